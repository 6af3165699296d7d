"""From a trace to the steps of the rank that wrote it."""

import re
from contextlib import suppress

from labkit.errors import DataError
from labkit.importers.chrome import Slice, Trace, whole_number
from labkit.importers.files import MAX_RANKS, NothingToRead, rank_in_name
from labkit.importers.imported import INT64_END, RankSteps, Step
from labkit.importers.intervals import overlay
from labkit.importers.pytorch import gpu, host
from labkit.importers.pytorch.names import LAUNCHES, ON_HOST, STEP_MARK, landmark
from labkit.importers.pytorch.steps import count_whole_steps, deal_to_steps, find_steps
from labkit.importers.pytorch.transfers import number_buckets

SOURCE = "PyTorch profiler"
# The slices whose arguments give sizes. This is also matched within JSON, where a name ends at its quote.
WITH_ARGS = re.compile(r'gloo:|nccl|rccl|aten::(?:linear|conv[123]d|embedding)(?:$|")')


def wrote(trace: Trace) -> bool:
    """Whether PyTorch's profiler wrote this trace."""
    return "schemaVersion" in trace.header or any(
        piece.name.startswith((STEP_MARK, "aten::")) for piece in trace.slices
    )


def read_worker(trace: Trace) -> RankSteps:
    worker = _identify(trace)
    on_host = [piece for piece in trace.slices if piece.category in ON_HOST]
    names = {piece.name for piece in on_host}
    categories = {piece.category for piece in trace.slices}
    has_loader = any(landmark(name) == "data" for name in names)

    steps, thread = find_steps(on_host, worker.limits)
    work = deal_to_steps(on_host, steps, thread)
    for step, pieces in zip(steps, work, strict=True):
        step.samples = host.batch_size(pieces)
        step.main = host.phases(step, pieces, has_loader)

    if steps and "kernel" in categories:
        gpu.move_to_gpu(steps, trace.slices, worker.limits)
    else:
        for step, pieces in zip(steps, work, strict=True):
            step.main = overlay(step.main, host.waits(step, pieces))
        if _used_a_gpu(trace.slices, names, categories):
            worker.lacks_kernels = True
            worker.limits.append(
                "The job used GPUs but a trace has no kernels, so its times are those of launching work, "
                "not of doing it. Profile with ProfilerActivity.CUDA."
            )
    if not has_loader:
        worker.limits.append(
            "With no DataLoader in a trace, `data` is the time before a step's forward pass."
        )

    if trace.cut_off:
        steps = steps[: count_whole_steps(work)]
    worker.steps = [step for step in steps if _has_work(step)]
    if not worker.steps:
        reason = "has no steps: call the profiler's step() after each batch"
        raise NothingToRead(trace.path, "is cut off before its first whole step" if trace.cut_off else reason)
    for step in worker.steps:
        step.comm = number_buckets(step.comm)
    worker.pid = thread[0] if thread else None
    if "DistributedDataParallel.forward" in names:
        worker.kvstore = "allreduce"
    return worker


def _used_a_gpu(slices: list[Slice], names_on_host: set[str], categories: set[str]) -> bool:
    """A job on the CPU may still ask CUDA about its devices, so only a launch counts."""
    if any(name.startswith("nccl:") for name in names_on_host):
        return True
    if categories.isdisjoint(LAUNCHES):
        return False
    return any(piece.category in LAUNCHES and "launch" in piece.name.lower() for piece in slices)


def _has_work(step: Step) -> bool:
    """Stopping the profiler leaves a last step that is empty, or only learns that the data has run out."""
    return any(span.phase != "data" for span in step.main)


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
        if rank_fits and 0 <= origin_ns < INT64_END:
            host = str(trace.header.get("host_name") or "")
            return RankSteps(trace.path, rank, [], host=host, world_size=world_size, origin_ns=origin_ns)
    raise DataError(
        f"{trace.path}, distributedInfo or baseTimeNanoseconds: expected whole numbers, with "
        f"0 <= rank < world_size <= {MAX_RANKS:,}."
    )
