"""Joins the traces of a job's ranks, which were written apart and perhaps by different clocks."""

from itertools import count
from statistics import median

from labkit.errors import DataError
from labkit.importers.cycles import one_trace_a_worker, share_time
from labkit.importers.imported import NS_PER_US, ImportedRun, RankSteps, commonest, listed


def join_ranks(source: str, found: list[RankSteps]) -> ImportedRun:
    run = ImportedRun(source, {}, [])
    sizes = {worker.world_size: worker.path for worker in found if worker.world_size}
    if len(sizes) > 1:
        jobs = listed(f"{path} has {size} ranks" for size, path in sizes.items())
        raise DataError(f"These traces come from different jobs: {jobs}. Give each job its own folder.")
    found = one_trace_a_worker(found, run.limits)
    run.workers = {worker.rank: worker for worker in found if worker.rank is not None}
    free = (rank for rank in count() if rank not in run.workers)
    guessed = []
    for worker in found:
        if worker.rank is None:
            rank = next(free)
            run.workers[rank] = worker
            guessed.append(f"{worker.path.name} is taken as rank {rank}")
    if guessed:
        run.limits.append(f"With no rank in the file or its name, {listed(guessed)}.")
    run.batch_size = commonest(step.samples for worker in run.workers.values() for step in worker.steps)
    if run.batch_size:
        run.limits.append(
            f"The batch size, {run.batch_size}, is the leading size of the first layer's input."
        )
    run.limits.append("A trace has no loss, learning rate or staleness.")
    if any(worker.lacks_kernels for worker in found):
        run.data = {"unknown": ["kernels"]}
    _set_clocks(run)
    return run


def _set_clocks(run: ImportedRun) -> None:
    """Move each host's clock to that of the lowest rank's."""
    first = run.workers[min(run.workers)]
    first_ends = _allreduce_ends(first)
    for rank, worker in sorted(run.workers.items()):
        ahead = (worker.origin_ns - first.origin_ns) / NS_PER_US
        start = worker.steps[0].start + ahead
        apart = not share_time(first, worker)
        # An allreduce ends at nearly the same moment on all ranks, however late each joined it.
        lags = [
            time + ahead - first_ends[step]
            for step, time in _allreduce_ends(worker).items()
            if step in first_ends
        ]
        if lags and (apart or worker.host != first.host):
            worker.origin_ns -= round(median(lags) * NS_PER_US)
            run.limits.append("The hosts' clocks were matched by the ends of their allreduces.")
        elif apart:
            worker.origin_ns -= round((start - first.steps[0].start) * NS_PER_US)
            run.limits.append(
                f"Rank {rank}'s trace shares no time with rank {min(run.workers)}'s, so it was moved to "
                "start with it. Its clock is off, or it was profiled at another time."
            )


def _allreduce_ends(worker: RankSteps) -> dict[int, float]:
    return {step.number: part.end for step in worker.steps for part in step.comm if part.phase == "allreduce"}
