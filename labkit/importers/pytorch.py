"""One rank's steps, from a trace of PyTorch's profiler.

A trace names operators, not phases. A few landmarks give their phase away, and the operators between take
theirs from their place: `forward` before the backward pass, and `update` after it. Nothing marks a wait,
which shows only as a gap in the work while a collective runs.
"""

import math
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from labkit.errors import DataError
from labkit.importers.chrome import Slice, Trace
from labkit.importers.files import MAX_RANKS, NothingToRead, rank_in_name
from labkit.importers.intervals import Span, join, overlay, subtract, union
from labkit.importers.job import Step, Transfer, Worker, commonest

SOURCE = "PyTorch profiler"
WITH_ARGS = re.compile(r"gloo:|nccl|aten::(linear|conv[123]d|embedding)$")

_SHORTEST_WAIT = 200  # µs; a shorter gap is the framework's own time between two operators
_LANDMARKS = {
    "enumerate(DataLoader)": "data",
    "DistributedDataParallel.forward": "forward",
    "FullyShardedDataParallel.forward": "forward",
    "autograd::engine::evaluate_function": "backward",
    "torch.distributed.ddp.reducer::copy_bucket_to_grad": "copy",
    "Optimizer.": "update",
}
_BLOCKING = ("c10d::", "_c10d_functional::wait_tensor", "record_param_comms")  # operators that do no work
_OPERATORS = ("cpu_op", "operator")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_COLLECTIVES = {
    "allreduce": "allreduce", "reducescatter": "reduce_scatter", "allgather": "allgather",
    "alltoall": "alltoall", "broadcast": "broadcast", "barrier": "barrier", "reduce": "reduce",
    "gather": "gather", "scatter": "scatter", "sendrecv": "sendrecv", "send": "send", "recv": "recv",
}  # fmt: skip
_ITEM_BYTES = {
    "double": 8, "long": 8, "long int": 8, "float": 4, "int": 4, "half": 2, "bfloat16": 2,
    "byte": 1, "char": 1, "unsigned char": 1, "signed char": 1, "bool": 1,
}  # fmt: skip


def wrote(trace: Trace) -> bool:
    return "schemaVersion" in trace.header or any(
        piece.name.startswith(("ProfilerStep#", "aten::")) for piece in trace.slices
    )


def read_worker(trace: Trace) -> Worker:
    worker = _identify(trace)
    host = [piece for piece in trace.slices if piece.category in (*_OPERATORS, "user_annotation")]
    steps, thread = _find_steps(host, worker.limits)
    # The backward pass of a GPU has a thread of its own. Other threads only load data or communicate.
    threads = {thread} | {piece.thread for piece in host if _landmark(piece.name) == "backward"}
    work: list[list[Slice]] = [[] for _ in steps]
    calls: list[list[Transfer]] = [[] for _ in steps]
    starts = [step.start for step in steps]
    for piece in host:
        if (index := bisect_right(starts, piece.start) - 1) < 0 or piece.start >= steps[index].end:
            continue
        if piece.name.startswith(("gloo:", "nccl:")):
            calls[index].append(_transfer(piece))
        elif piece.thread in threads and (piece.category in _OPERATORS or _landmark(piece.name)):
            work[index].append(piece)
    has_loader = any(_landmark(piece.name) == "data" for piece in host)
    for step, pieces, transfers in zip(steps, work, calls, strict=True):
        step.comm, step.samples = transfers, _batch_size(pieces)
        step.main = step.clip(join(_label(pieces)))
        if pieces and not has_loader:
            step.main = overlay(step.main, _before_forward(step, pieces))
    on_nccl = any(piece.name.startswith("nccl:") for piece in host)
    if any(piece.category == "kernel" for piece in trace.slices) and steps:
        _move_to_gpu(steps, trace.slices, on_nccl)
        worker.limits.append("Phases show when the GPU ran their kernels, not when the host launched them.")
    else:
        for step, pieces in zip(steps, work, strict=True):
            step.main = overlay(step.main, _waits(step, _working(pieces), _handovers(pieces)))
        if on_nccl or any(piece.category in _LAUNCHES for piece in trace.slices):
            worker.limits.append(
                "The job used GPUs but a trace has no kernels, so its times are those of launching work, "
                "not of doing it. Profile with ProfilerActivity.CUDA."
            )
    if not has_loader:
        worker.limits.append(
            "With no DataLoader in a trace, `data` is the time before a step's forward pass."
        )
    while trace.cut_off and work and not any(piece.name.startswith("Optimizer.step") for piece in work[-1]):
        del steps[-1], work[-1]  # a step's own event is written before those inside it
    worker.steps = [step for step in steps if step.main]  # stopping the profiler leaves an empty one
    if not worker.steps:
        reason = "has no steps: call the profiler's step() after each batch"
        raise NothingToRead(trace.path, "is cut off before its first whole step" if trace.cut_off else reason)
    for step in worker.steps:
        step.comm = _number_buckets(step.comm)
    if any(piece.name == "DistributedDataParallel.forward" for piece in host):
        worker.kvstore = "allreduce"
    return worker


def _identify(trace: Trace) -> Worker:
    try:
        info = trace.header.get("distributedInfo") or {}
        rank, size = info.get("rank", rank_in_name(trace.path)), int(info.get("world_size", 0))
        rank, origin = None if rank is None else int(rank), int(trace.header.get("baseTimeNanoseconds", 0))
        if 0 <= (rank or 0) < (size or MAX_RANKS) <= MAX_RANKS and 0 <= origin < 2**63:
            return Worker(trace.path, rank, [], str(trace.header.get("host_name") or ""), size, origin)
    except (AttributeError, OverflowError, TypeError, ValueError):
        pass
    raise DataError(
        f"{trace.path}, distributedInfo or baseTimeNanoseconds: expected whole numbers, with "
        f"0 <= rank < world_size <= {MAX_RANKS:,}."
    )


def _find_steps(host: list[Slice], limits: list[str]) -> tuple[list[Step], Any]:
    """The steps, and the thread that ran them."""
    if marks := [piece for piece in host if re.fullmatch(r"ProfilerStep#\d{1,15}", piece.name)]:
        thread = commonest(mark.thread for mark in marks)
        steps = [Step(int(m.name.partition("#")[2]), m.start, m.end) for m in marks if m.thread == thread]
        for step, following in pairwise(steps):
            step.end = min(step.end, following.start)
        return steps, thread
    if not (updates := [piece for piece in host if piece.name.startswith("Optimizer.step")]):
        return [], None
    limits.append("With no ProfilerStep marks in a trace, steps end with the optimizer's and count from 0.")
    last = updates[-1]  # a model can have several optimizers, which step in turn
    edges = [host[0].start, *(span.end for span in union(u for u in updates if u.name == last.name))]
    return [Step(number, start, end) for number, (start, end) in enumerate(pairwise(edges))], last.thread


@lru_cache(maxsize=4096)
def _landmark(name: str) -> str:
    return next((phase for prefix, phase in _LANDMARKS.items() if name.startswith(prefix)), "")


def _label(pieces: list[Slice]) -> Iterator[Span]:
    """The outermost slices of a step, each with its phase."""
    outermost: list[Slice] = []
    for piece in pieces:
        if not outermost or piece.end > outermost[-1].end:
            outermost.append(piece)
    phases = [_landmark(piece.name) for piece in outermost]
    # With gradient accumulation, a forward pass follows every backward pass but the last.
    last = max((number for number, phase in enumerate(phases) if phase == "backward"), default=math.inf)
    copied = max((number for number, phase in enumerate(phases) if phase == "copy"), default=-1)
    for number, (piece, phase) in enumerate(zip(outermost, phases, strict=True)):
        if not phase:
            phase = "forward" if number < last else "copy" if number < copied else "update"
        yield Span(piece.start, piece.end, phase)


def _before_forward(step: Step, pieces: list[Slice]) -> list[Span]:
    """Where a loop without a DataLoader must be getting its batch."""
    forward = next((piece for piece in pieces if _landmark(piece.name) == "forward"), pieces[0])
    updates = (piece for piece in pieces if _landmark(piece.name) == "update")
    return subtract([Span(step.start, forward.start, "data")], updates)


def _working(pieces: list[Slice]) -> list[Span]:
    """When a step's threads were busy. `forward` is only a label, under which a thread may well block."""
    busy = union(piece for piece in pieces if piece.category in _OPERATORS or _landmark(piece.name) == "data")
    return subtract(busy, (piece for piece in pieces if piece.name.startswith(_BLOCKING)))


def _handovers(pieces: list[Slice]) -> list[Span]:
    """From a backward pass to DDP's copies of the sums. A gap there is a wait even with no collective."""
    spans, backward_end = [], None
    for piece in pieces:
        if (phase := _landmark(piece.name)) == "backward":
            backward_end = piece.end
        elif phase == "copy" and backward_end is not None and backward_end < piece.start:
            spans.append(Span(backward_end, piece.start))
    return spans


def _waits(step: Step, busy: list[Span], also_blocked: list[Span]) -> list[Span]:
    gaps = step.clip(subtract(union([*step.comm, *also_blocked], "wait"), busy))
    return [gap for gap in gaps if gap.end - gap.start >= _SHORTEST_WAIT]


def _move_to_gpu(steps: list[Step], slices: list[Slice], on_nccl: bool) -> None:
    """Replace the host's times, which run ahead, with those of the kernels that it launched."""
    launches = {piece.correlation: piece.start for piece in slices if piece.category in _LAUNCHES}
    launches.pop(None, None)
    starts = [step.start for step in steps]
    kernels: list[list[Span]] = [[] for _ in steps]
    nccl: list[list[Transfer]] = [[] for _ in steps]
    launched = free_at = -math.inf
    for kernel in (piece for piece in slices if piece.category in _KERNELS):
        launched = launches.get(kernel.correlation, launched)  # with no launch, it goes with the one before
        if (index := bisect_right(starts, launched) - 1) < 0:
            free_at = max(free_at, kernel.end)  # left over from before the first step
        elif launched >= (step := steps[index]).end or not step.main:
            continue
        elif kernel.name.startswith("nccl"):
            call = next((call for call in step.comm if call.start <= launched <= call.end), None)
            transfer = _transfer(kernel)
            if call:  # it knows the collective, where the kernel's name may be generic
                transfer = transfer._replace(phase=call.phase, bytes=max(call.bytes, transfer.bytes))
            nccl[index].append(transfer)
        else:
            phase = step.main[max(bisect_right(step.main, (launched, math.inf)) - 1, 0)].phase
            kernels[index].append(Span(kernel.start, kernel.end, "copy" if "HtoD" in kernel.name else phase))
    for step, work, transfers in zip(steps, kernels, nccl, strict=True):
        loading = [span for span in step.main if span.phase == "data"]
        step.comm = transfers if transfers or on_nccl else step.comm
        step.start = max(step.start, free_at)
        step.end = free_at = max(step.start, step.end, *(part.end for part in work + union(transfers)))
        starved = subtract(loading, work)  # loading costs only the time in which the GPU has nothing to do
        step.main = step.clip(overlay(join(work), starved, _waits(step, work, []))) if work else []


def _transfer(piece: Slice) -> Transfer:
    args = piece.args or {}
    name = str(args.get("Collective name") or piece.name).lower().replace("_", "")
    phase = next((phase for word, phase in _COLLECTIVES.items() if word in name), "collective")
    try:
        if "In msg nelems" in args:
            count, kind = args["In msg nelems"], args["dtype"]
        else:
            count, kind = math.prod(map(int, args["Input Dims"][0])), args["Input type"][0]
        size = int(count) * _ITEM_BYTES[kind.lower().removeprefix("c10::")]
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):  # shapes are optional
        size = -1
    return Transfer(piece.start, piece.end, phase, size if 0 <= size < 2**63 else -1)


def _number_buckets(transfers: list[Transfer]) -> list[Transfer]:
    seen: Counter[str] = Counter()
    numbered = []
    for transfer in transfers:
        numbered.append(transfer._replace(key=f"bucket {seen[transfer.phase]}"))
        seen[transfer.phase] += 1
    return numbered


def _batch_size(pieces: list[Slice]) -> int | None:
    """The leading size of the first layer's input, summed over the step's forward passes."""
    total, counted = 0, False
    for piece in pieces:
        if _landmark(piece.name) in ("data", "forward"):
            counted = False
        elif piece.args and not counted:
            try:
                total += int(piece.args["Input Dims"][1 if piece.name == "aten::embedding" else 0][0])
            except (LookupError, OverflowError, TypeError, ValueError):
                return None
            counted = True
    return total if 0 < total < 2**31 else None
