"""One rank's steps, from a profile of MXNet's engine.

A profile marks no steps. One starts wherever a layer runs forward after a backward pass, and lasts until
the next, so it ends with the loading of the next batch.
"""

import re
from bisect import bisect_left

from labkit.importers.chrome import Slice, Trace
from labkit.importers.files import NothingToRead, rank_in_name
from labkit.importers.imported import RankSteps, Step, Transfer, commonest
from labkit.importers.intervals import Interval, overlay, union

SOURCE = "MXNet profiler"

_BOOKKEEPING = ("WaitForVar", "DeleteVariable", "DeleteOperator", "SetupExec")
_LIMITS = [
    "An MXNet profile gives no keys or sizes for transfers, nor whether the store was synchronous.",
    "MXNet does not profile its data iterators: between passes, idle time is `wait` while a transfer runs "
    "and `data` otherwise.",
    "An MXNet profile has no step numbers, so steps count from 0 as if all ranks began profiling together.",
]


def wrote(trace: Trace) -> bool:
    return any(piece.category == "operator" for piece in trace.slices)


def read_worker(trace: Trace) -> RankSteps:
    operators = [p for p in trace.slices if p.category == "operator" and not p.name.startswith(_BOOKKEEPING)]
    transfers = [_transfer(piece) for piece in operators if piece.name.startswith("KVStoreDist")]
    operators = [piece for piece in operators if not piece.name.startswith("KVStoreDist")]
    devices = [piece.thread[0] for piece in operators if "_backward" in piece.name]
    device = commonest(devices)
    passes = _find_passes([piece for piece in operators if piece.thread[0] == device])
    # The last step ends with its own work, not with whatever else ran until the profiler stopped.
    finish = max((part.end for part in union(transfers) + _updates(operators)), default=0.0)
    ends = [forward.start for forward, _ in passes[1:]]
    if passes and (last := passes[-1][1]):
        ends.append(max(finish, last.end))
    steps = []
    for number, ((forward, backward), end) in enumerate(zip(passes, ends, strict=False)):
        step = Step(number, forward.start, end)
        step.comm = transfers[bisect_left(transfers, (step.start,)) : bisect_left(transfers, (end,))]
        others = operators[bisect_left(operators, (step.start,)) : bisect_left(operators, (end,))]
        lane = overlay(
            []
            if trace.cut_off
            else [Interval(step.start, end, "data")],  # a lost transfer would look like data
            union(step.comm, "wait"),
            union((piece for piece in others if piece.name.startswith(("Copy", "KVStore"))), "copy"),
            _updates(others),
            [forward],
            [backward] if backward else [],
        )
        step.main = step.clip(lane)
        steps.append(step)
    if trace.cut_off and (len(steps) < 2 or not 0 < len(steps[-2].comm) <= len(steps[-1].comm)):
        del steps[-1:]  # nothing shows that it is whole
    if not steps:
        reason = "has no forward and backward pass: profile a worker while it trains, with profile_all=True"
        raise NothingToRead(trace.path, "is cut off before its first whole step" if trace.cut_off else reason)
    limits = list(_LIMITS)
    if len(set(devices)) > 1:
        limits.append("Of a worker with several devices, the passes of only one are shown.")
    return RankSteps(trace.path, rank_in_name(trace.path), steps, limits=limits)


def _find_passes(operators: list[Slice]) -> list[tuple[Interval, Interval | None]]:
    """Each forward pass of one device, with its backward pass if the profile lasted that long."""
    parts = {
        name: re.findall(r"\w+", name) for name in {piece.name for piece in operators}
    }  # "[a,b]" is a bulk
    derived = {part.removeprefix("_backward_") for p in parts.values() for part in p if "_backward_" in part}
    # Layers have capitals. Plain operators, such as `sum`, also serve metrics after the backward pass.
    layers = {name for name in derived if name[:1].isupper()} or derived
    passes: list[tuple[Interval, Interval | None]] = []
    for piece in operators:
        forward, backward = passes[-1] if passes else (None, None)
        if "_backward" in piece.name:
            if forward:
                start, end = (backward.start, backward.end) if backward else (piece.start, piece.end)
                passes[-1] = forward._replace(end=start), Interval(start, max(end, piece.end), "backward")
        elif (backward or not forward) and layers.intersection(parts[piece.name]):
            passes.append((Interval(piece.start, piece.end, "forward"), None))
    return passes


def _updates(operators: list[Slice]) -> list[Interval]:
    return union((piece for piece in operators if "_update" in piece.name), "update")


def _transfer(piece: Slice) -> Transfer:
    phase = "".join(verb.lower() for verb in ("Push", "Pull") if verb in piece.name)
    return Transfer(piece.start, piece.end, phase or "pushpull")
