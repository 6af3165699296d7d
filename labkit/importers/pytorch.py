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
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise

from labkit.errors import DataError
from labkit.importers.chrome import Slice, Thread, Trace, whole_number
from labkit.importers.files import MAX_RANKS, NothingToRead, rank_in_name
from labkit.importers.imported import RankSteps, Step, Transfer, commonest
from labkit.importers.intervals import Interval, join, overlay, starting_between, subtract, union

SOURCE = "PyTorch profiler"
# The slices whose arguments give sizes. This is also matched within JSON, where a name ends at its quote.
WITH_ARGS = re.compile(r'gloo:|nccl|aten::(?:linear|conv[123]d|embedding)(?:$|")')

_SHORTEST_WAIT = 200  # µs; a shorter gap is the framework's own time between two operators
_STEP_MARK = re.compile(r"ProfilerStep#\d{1,15}")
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
_ON_HOST = (*_OPERATORS, "user_annotation")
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
_INT32_END = 2**31  # a record's columns hold nothing larger
_INT64_END = 2**63


def wrote(trace: Trace) -> bool:
    """Whether PyTorch's profiler wrote this trace."""
    return "schemaVersion" in trace.header or any(
        piece.name.startswith(("ProfilerStep#", "aten::")) for piece in trace.slices
    )


def read_worker(trace: Trace) -> RankSteps:
    worker = _identify(trace)
    host = [piece for piece in trace.slices if piece.category in _ON_HOST]
    names = {piece.name for piece in host}
    categories = {piece.category for piece in trace.slices}
    has_loader = any(_landmark(name) == "data" for name in names)
    on_nccl = any(name.startswith("nccl:") for name in names)

    steps, thread = _find_steps(host, worker.limits)
    work = _deal_to_steps(host, steps, thread)
    for step, pieces in zip(steps, work, strict=True):
        step.samples = _batch_size(pieces)
        step.main = step.clip(join(_label(pieces)))
        if pieces and not has_loader:
            step.main = overlay(step.main, _before_forward(step, pieces))

    if "kernel" in categories and steps:
        _move_to_gpu(steps, trace.slices, on_nccl)
        worker.limits.append("Phases show when the GPU ran their kernels, not when the host launched them.")
    else:
        for step, pieces in zip(steps, work, strict=True):
            step.main = overlay(step.main, _waits(step, _working(pieces), _gaps_before_copies(pieces)))
        if on_nccl or categories.intersection(_LAUNCHES):
            worker.limits.append(
                "The job used GPUs but a trace has no kernels, so its times are those of launching work, "
                "not of doing it. Profile with ProfilerActivity.CUDA."
            )
    if not has_loader:
        worker.limits.append(
            "With no DataLoader in a trace, `data` is the time before a step's forward pass."
        )

    if trace.cut_off:
        steps = steps[: _count_whole_steps(work)]
    worker.steps = [step for step in steps if step.main]  # stopping the profiler leaves an empty one
    if not worker.steps:
        reason = "has no steps: call the profiler's step() after each batch"
        raise NothingToRead(trace.path, "is cut off before its first whole step" if trace.cut_off else reason)
    for step in worker.steps:
        step.comm = _number_buckets(step.comm)
    if "DistributedDataParallel.forward" in names:
        worker.kvstore = "allreduce"
    return worker


def _identify(trace: Trace) -> RankSteps:
    """Whose trace this is, from its header. The steps are still to be found."""
    with suppress(AttributeError, OverflowError, TypeError, ValueError):
        info = trace.header.get("distributedInfo") or {}
        rank = info.get("rank", rank_in_name(trace.path))
        if rank is not None:
            rank = whole_number(rank)
        world_size = whole_number(info.get("world_size", 0))
        origin_ns = whole_number(trace.header.get("baseTimeNanoseconds", 0))
        rank_fits = 0 <= (rank or 0) < (world_size or MAX_RANKS) <= MAX_RANKS
        if rank_fits and 0 <= origin_ns < _INT64_END:
            host = str(trace.header.get("host_name") or "")
            return RankSteps(trace.path, rank, [], host=host, world_size=world_size, origin_ns=origin_ns)
    raise DataError(
        f"{trace.path}, distributedInfo or baseTimeNanoseconds: expected whole numbers, with "
        f"0 <= rank < world_size <= {MAX_RANKS:,}."
    )


def _find_steps(host: list[Slice], limits: list[str]) -> tuple[list[Step], Thread | None]:
    """The steps, and the thread that ran them."""
    mark_names = set(filter(_STEP_MARK.fullmatch, {piece.name for piece in host}))
    marks = [piece for piece in host if piece.name in mark_names]
    if marks:
        thread = commonest(mark.thread for mark in marks)
        steps = [
            Step(int(mark.name.removeprefix("ProfilerStep#")), mark.start, mark.end)
            for mark in marks
            if mark.thread == thread
        ]
        for step, following in pairwise(steps):
            step.end = min(step.end, following.start)
        return steps, thread
    updates = [piece for piece in host if piece.name.startswith("Optimizer.step")]
    if not updates:
        return [], None
    limits.append("With no ProfilerStep marks in a trace, steps end with the optimizer's and count from 0.")
    last = updates[-1]  # a model can have several optimizers, which step in turn
    ends = [interval.end for interval in union(piece for piece in updates if piece.name == last.name)]
    edges = [host[0].start, *ends]
    return [Step(number, start, end) for number, (start, end) in enumerate(pairwise(edges))], last.thread


def _deal_to_steps(host: list[Slice], steps: list[Step], main_thread: Thread | None) -> list[list[Slice]]:
    """Give each step its collectives, as `step.comm`, and return each step's slices of work."""
    # The backward pass of a GPU has a thread of its own. Other threads only load data or communicate.
    threads = {main_thread} | {piece.thread for piece in host if _landmark(piece.name) == "backward"}
    work = []
    for step in steps:
        pieces = []
        for piece in starting_between(host, step.start, step.end):
            if piece.name.startswith(("gloo:", "nccl:")):
                step.comm.append(_transfer(piece))
            elif piece.thread in threads and (piece.category in _OPERATORS or _landmark(piece.name)):
                pieces.append(piece)
        work.append(pieces)
    return work


def _count_whole_steps(work: list[list[Slice]]) -> int:
    """A step's own event is written before those inside it, so only its update shows that it is whole."""
    for count in range(len(work), 0, -1):
        if any(piece.name.startswith("Optimizer.step") for piece in work[count - 1]):
            return count
    return 0


@lru_cache(maxsize=4096)
def _landmark(name: str) -> str:
    """The phase that a slice's name gives away, or "" if it gives none."""
    return next((phase for prefix, phase in _LANDMARKS.items() if name.startswith(prefix)), "")


def _label(pieces: list[Slice]) -> Iterator[Interval]:
    """The outermost slices of a step, each with its phase."""
    outermost: list[Slice] = []
    for piece in pieces:
        if not outermost or piece.end > outermost[-1].end:
            outermost.append(piece)
    phases = [_landmark(piece.name) for piece in outermost]
    # With gradient accumulation, a forward pass follows every backward pass but the last.
    last_backward = max(
        (place for place, phase in enumerate(phases) if phase == "backward"), default=math.inf
    )
    last_copy = max((place for place, phase in enumerate(phases) if phase == "copy"), default=-1)
    for place, (piece, landmark) in enumerate(zip(outermost, phases, strict=True)):
        if landmark:
            phase = landmark
        elif place < last_backward:
            phase = "forward"
        elif place < last_copy:
            phase = "copy"
        else:
            phase = "update"
        yield Interval(piece.start, piece.end, phase)


def _before_forward(step: Step, pieces: list[Slice]) -> list[Interval]:
    """Where a loop without a DataLoader must be getting its batch."""
    forward = next((piece for piece in pieces if _landmark(piece.name) == "forward"), pieces[0])
    updates = (piece for piece in pieces if _landmark(piece.name) == "update")
    return subtract([Interval(step.start, forward.start, "data")], updates)


def _working(pieces: list[Slice]) -> list[Interval]:
    """When a step's threads were busy. `forward` is only a label, under which a thread may well block."""
    busy = union(piece for piece in pieces if piece.category in _OPERATORS or _landmark(piece.name) == "data")
    return subtract(busy, (piece for piece in pieces if piece.name.startswith(_BLOCKING)))


def _gaps_before_copies(pieces: list[Slice]) -> list[Interval]:
    """From a backward pass to DDP's copies of the sums. A gap there is a wait even with no collective."""
    gaps = []
    backward_end = math.inf
    for piece in pieces:
        phase = _landmark(piece.name)
        if phase == "backward":
            backward_end = piece.end
        elif phase == "copy" and backward_end < piece.start:
            gaps.append(Interval(backward_end, piece.start))
    return gaps


def _waits(step: Step, busy: list[Interval], also_blocked: list[Interval]) -> list[Interval]:
    """When a collective ran, or the worker was otherwise blocked, and no work was done."""
    gaps = step.clip(subtract(union([*step.comm, *also_blocked], "wait"), busy))
    return [gap for gap in gaps if gap.end - gap.start >= _SHORTEST_WAIT]


def _move_to_gpu(steps: list[Step], slices: list[Slice], on_nccl: bool) -> None:
    """Replace the host's times, which run ahead, with those of the kernels that it launched."""
    launches = {piece.correlation: piece.start for piece in slices if piece.category in _LAUNCHES}
    launches.pop(None, None)
    starts = [step.start for step in steps]
    kernels: list[list[Interval]] = [[] for _ in steps]
    nccl: list[list[Transfer]] = [[] for _ in steps]
    launched = -math.inf
    free_at = -math.inf  # when the GPU has finished all earlier work
    for kernel in (piece for piece in slices if piece.category in _KERNELS):
        launched = launches.get(kernel.correlation, launched)  # with no launch, it goes with the one before
        index = bisect_right(starts, launched) - 1
        if index < 0:
            free_at = max(free_at, kernel.end)  # left over from before the first step
            continue
        step = steps[index]
        if launched >= step.end or not step.main:
            continue
        if kernel.name.startswith("nccl"):
            nccl[index].append(_nccl_transfer(kernel, step, launched))
        else:
            phase = "copy" if "HtoD" in kernel.name else _phase_at(step, launched)
            kernels[index].append(Interval(kernel.start, kernel.end, phase))
    for step, work, transfers in zip(steps, kernels, nccl, strict=True):
        loading = [span for span in step.main if span.phase == "data"]
        if transfers or on_nccl:
            step.comm = transfers
        step.start = max(step.start, free_at)
        step.end = max(step.start, step.end, *(part.end for part in work + union(transfers)))
        free_at = step.end
        starved = subtract(loading, work)  # loading costs only the time in which the GPU has nothing to do
        step.main = step.clip(overlay(join(work), starved, _waits(step, work, []))) if work else []


def _phase_at(step: Step, time: float) -> str:
    """The phase that the host had last begun by `time`."""
    index = bisect_right(step.main, time, key=lambda interval: interval.start) - 1
    return step.main[max(index, 0)].phase


def _nccl_transfer(kernel: Slice, step: Step, launched: float) -> Transfer:
    """The kernel gives the times. The host's call gives the collective, as a kernel's name may be generic."""
    transfer = _transfer(kernel)
    for call in step.comm:
        if call.start <= launched <= call.end:
            return transfer._replace(phase=call.phase, bytes=max(call.bytes, transfer.bytes))
    return transfer


def _transfer(piece: Slice) -> Transfer:
    args = piece.args or {}
    name = str(args.get("Collective name") or piece.name).lower().replace("_", "")
    phase = next((phase for word, phase in _COLLECTIVES.items() if word in name), "collective")
    try:
        if "In msg nelems" in args:
            count = whole_number(args["In msg nelems"])
            dtype = args["dtype"]
        else:
            count = math.prod(map(whole_number, args["Input Dims"][0]))
            dtype = args["Input type"][0]
        size = count * _ITEM_BYTES[dtype.lower().removeprefix("c10::")]
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError):  # shapes are optional
        size = -1
    return Transfer(piece.start, piece.end, phase, size if 0 <= size < _INT64_END else -1)


def _number_buckets(transfers: list[Transfer]) -> list[Transfer]:
    seen: Counter[str] = Counter()
    numbered = []
    for transfer in transfers:
        numbered.append(transfer._replace(key=f"bucket {seen[transfer.phase]}"))
        seen[transfer.phase] += 1
    return numbered


def _batch_size(pieces: list[Slice]) -> int | None:
    """The leading size of the first layer's input, summed over the step's forward passes."""
    total = 0
    counted = False  # the present forward pass
    for piece in pieces:
        if _landmark(piece.name) in ("data", "forward"):
            counted = False
        elif piece.args and not counted:
            batch_argument = 1 if piece.name == "aten::embedding" else 0  # an embedding's table comes first
            try:
                shape = piece.args["Input Dims"][batch_argument]
                total += whole_number(shape[0])
            except (LookupError, OverflowError, TypeError, ValueError):
                return None
            counted = True
    return total if 0 < total < _INT32_END else None
