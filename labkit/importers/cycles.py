"""Several traces of one process. PyTorch's profiler writes a file for each cycle of its schedule."""

from dataclasses import replace

from labkit.errors import counted
from labkit.importers.imported import NS_PER_US, RankSteps, Step, listed


def one_trace_a_worker(traces: list[RankSteps], limits: list[str]) -> list[RankSteps]:
    """Join the cycles of each process, and leave out what another profiling of it, or another run, wrote."""
    by_worker: list[list[RankSteps]] = []
    for trace in traces:
        same = next((files for files in by_worker if _is_same_worker(files[0], trace)), None)
        if same:
            same.append(trace)
        else:
            by_worker.append([trace])

    workers = []
    skipped = []
    for first, *others in by_worker:
        cycles = [first]
        for trace in others:
            if _is_another_cycle(trace, cycles):
                cycles.append(trace)
            else:
                skipped.append(trace.path.name)
        workers.append(_joined(cycles))
    if skipped:
        limits.append(f"Only the first profiling of each worker was read. Skipped: {listed(skipped)}.")
    return workers


def share_time(one: RankSteps, other: RankSteps) -> bool:
    ahead = (other.origin_ns - one.origin_ns) / NS_PER_US
    return (
        other.steps[0].start + ahead <= one.steps[-1].end
        and one.steps[0].start <= other.steps[-1].end + ahead
    )


def _is_same_worker(one: RankSteps, other: RankSteps) -> bool:
    if one.rank is not None or other.rank is not None:
        return one.rank == other.rank
    if share_time(one, other):
        return False
    # Hosts' clocks can differ. But processes that never talk and never meet are not the workers of one job.
    talk = any(step.comm for step in one.steps + other.steps)
    return _is_same_process(one, other) or not talk


def _is_same_process(one: RankSteps, other: RankSteps) -> bool:
    return one.pid is not None and (one.host, one.pid) == (other.host, other.pid)


def _is_another_cycle(trace: RankSteps, cycles: list[RankSteps]) -> bool:
    known = {step.number for cycle in cycles for step in cycle.steps}
    return _is_same_process(cycles[0], trace) and known.isdisjoint(step.number for step in trace.steps)


def _joined(cycles: list[RankSteps]) -> RankSteps:
    """End to end, since the time between two cycles belongs to steps that were not traced."""
    first, *later = sorted(cycles, key=lambda cycle: cycle.steps[0].number)
    for cycle in later:
        gap = cycle.steps[0].start - first.steps[-1].end
        first.steps += [_earlier(step, gap) for step in cycle.steps]
        first.limits += cycle.limits
    if later:
        first.limits.append(f"The {counted(len(cycles), 'profiling cycle')} of a worker lie end to end.")
    return first


def _earlier(step: Step, by: float) -> Step:
    return replace(
        step,
        start=step.start - by,
        end=step.end - by,
        main=[span._replace(start=span.start - by, end=span.end - by) for span in step.main],
        comm=[part._replace(start=part.start - by, end=part.end - by) for part in step.comm],
    )
