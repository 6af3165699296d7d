"""One rank's steps, from a profile of MXNet's engine.

A profile marks no steps. One starts wherever a layer runs forward after a backward pass, and lasts until
the next, so it ends with the loading of the next batch.
"""

import re
from dataclasses import dataclass

from labkit.importers.chrome import Slice, Trace
from labkit.importers.files import NothingToRead, rank_in_name
from labkit.importers.imported import RankSteps, Step, Transfer, commonest
from labkit.importers.intervals import Interval, overlay, starting_between, union

SOURCE = "MXNet profiler"

_BOOKKEEPING = ("WaitForVar", "DeleteVariable", "DeleteOperator", "SetupExec")
_LIMITS = [
    "An MXNet profile gives no keys or sizes for transfers, nor whether the store was synchronous.",
    "MXNet does not profile its data iterators: between passes, idle time is `wait` while a transfer runs "
    "and `data` otherwise.",
    "An MXNet profile has no step numbers, so steps count from 0 as if all ranks began profiling together.",
]


@dataclass
class _Pass:
    forward: Interval
    backward: Interval | None = None  # None if the profile ended before it


def wrote(trace: Trace) -> bool:
    """Whether MXNet's profiler wrote this trace."""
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
    ends = [following.forward.start for following in passes[1:]]
    if passes and passes[-1].backward:
        ends.append(max(finish, passes[-1].backward.end))
    steps = []
    for number, (one_pass, end) in enumerate(zip(passes, ends, strict=False)):
        step = Step(number, one_pass.forward.start, end)
        step.comm = starting_between(transfers, step.start, end)
        others = starting_between(operators, step.start, end)
        copies = [piece for piece in others if piece.name.startswith(("Copy", "KVStore"))]
        lane = overlay(
            [] if trace.cut_off else [Interval(step.start, end, "data")],  # it may be a lost transfer
            union(step.comm, "wait"),
            union(copies, "copy"),
            _updates(others),
            [one_pass.forward],
            [one_pass.backward] if one_pass.backward else [],
        )
        step.main = step.clip(lane)
        steps.append(step)
    if trace.cut_off and not _last_is_whole(steps):
        steps = steps[:-1]
    if not steps:
        reason = "has no forward and backward pass: profile a worker while it trains, with profile_all=True"
        raise NothingToRead(trace.path, "is cut off before its first whole step" if trace.cut_off else reason)
    limits = list(_LIMITS)
    if len(set(devices)) > 1:
        limits.append("Of a worker with several devices, the passes of only one are shown.")
    return RankSteps(trace.path, rank_in_name(trace.path), steps, limits=limits)


def _last_is_whole(steps: list[Step]) -> bool:
    """The only sign of it is that it has all the transfers that the step before had."""
    return len(steps) >= 2 and 0 < len(steps[-2].comm) <= len(steps[-1].comm)


def _find_passes(operators: list[Slice]) -> list[_Pass]:
    """Each forward pass of one device, with its backward pass."""
    names = {piece.name for piece in operators}
    parts_of = {name: re.findall(r"\w+", name) for name in names}  # "[a,b]" is two operators run as one
    with_gradients = {
        part.removeprefix("_backward_")
        for parts in parts_of.values()
        for part in parts
        if "_backward_" in part
    }
    # Layers have capitals. Plain operators, such as `sum`, also serve metrics after the backward pass.
    layers = {name for name in with_gradients if name[:1].isupper()} or with_gradients
    passes: list[_Pass] = []
    for piece in operators:
        last = passes[-1] if passes else None
        if "_backward" in piece.name:
            if last:
                so_far = last.backward or Interval(piece.start, piece.end)
                last.forward = last.forward._replace(end=so_far.start)
                last.backward = Interval(so_far.start, max(so_far.end, piece.end), "backward")
        elif (last is None or last.backward) and layers.intersection(parts_of[piece.name]):
            passes.append(_Pass(Interval(piece.start, piece.end, "forward")))
    return passes


def _updates(operators: list[Slice]) -> list[Interval]:
    return union((piece for piece in operators if "_update" in piece.name), "update")


def _transfer(piece: Slice) -> Transfer:
    phase = "".join(verb.lower() for verb in ("Push", "Pull") if verb in piece.name)
    return Transfer(piece.start, piece.end, phase or "pushpull")
