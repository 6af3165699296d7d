"""Several traces of one process. PyTorch's profiler writes a file for each cycle of its schedule."""

from dataclasses import replace

from labkit.errors import counted
from labkit.importers.imported import NS_PER_US, RankSteps, Step, listed


def one_trace_a_worker(traces: list[RankSteps], limits: list[str]) -> list[RankSteps]:
    """Join the cycles of each process, and leave out what another profiling of it, or another run, wrote."""
    workers: list[list[RankSteps]] = []  # the cycles of each
    skipped = []
    for first, *others in _by_worker(traces):
        cycles = [first]
        for trace in others:
            if _is_another_cycle(trace, cycles):
                cycles.append(trace)
            else:
                skipped.append(trace)
        if workers and _is_of_another_run(cycles, workers):
            skipped += cycles
        else:
            workers.append(cycles)
    if skipped:
        names = listed(trace.path.name for trace in skipped)
        limits.append(f"Only the first profiling of each worker was read. Skipped: {names}.")
    return [_joined(cycles) for cycles in workers]


def share_time(one: RankSteps, other: RankSteps) -> bool:
    ahead = (other.origin_ns - one.origin_ns) / NS_PER_US
    return (
        other.steps[0].start + ahead <= one.steps[-1].end
        and one.steps[0].start <= other.steps[-1].end + ahead
    )


def _by_worker(traces: list[RankSteps]) -> list[list[RankSteps]]:
    groups: list[list[RankSteps]] = []
    for trace in traces:
        for group in groups:
            if _is_same_worker(trace, group):
                group.append(trace)
                break
        else:
            groups.append([trace])
    return groups


def _is_same_worker(trace: RankSteps, group: list[RankSteps]) -> bool:
    if trace.rank is not None or group[0].rank is not None:
        return trace.rank == group[0].rank
    # Processes in two containers can have one id, but one process cannot write two traces at once.
    return _is_same_process(trace, group[0]) and not any(share_time(trace, other) for other in group)


def _is_of_another_run(cycles: list[RankSteps], workers: list[list[RankSteps]]) -> bool:
    """A process with no rank, which neither talks to others nor runs beside them, is not their fellow."""
    talks = any(step.comm for cycle in cycles for step in cycle.steps)
    if cycles[0].rank is not None or talks:
        return False
    return not any(share_time(cycle, other) for cycle in cycles for worker in workers for other in worker)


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
