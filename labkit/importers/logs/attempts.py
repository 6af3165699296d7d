"""Why a log reports a batch twice: another worker has reached it, or the job has started again.

Workers write side by side, so their lines interleave and all batches are reported equally often. A restart
comes after all lines of the attempt before it, and repeats only the batches since its checkpoint.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from labkit.importers.logs.log import Place, Reading, Score

Line = TypeVar("Line", Reading, Score)

_USUAL_LAG = 2  # lines by which a worker may trail, with no other worker writing meanwhile


class Dealt(NamedTuple, Generic[Line]):
    by_rank: dict[int, list[Line]]  # each in order
    restarted: bool


def deal(lines: list[Line]) -> Dealt[Line]:
    """Each worker's lines, less those that a restart undid. Lines with no ranks are dealt in turn."""
    if all(line.rank is None for line in lines):
        return _deal_in_turn(lines)
    by_rank: dict[int, list[Line]] = defaultdict(list)
    restarted = False
    for line in lines:
        if line.rank is not None:
            own = by_rank[line.rank]
            while own and own[-1].place >= line.place:
                own.pop()
                restarted = True
            own.append(line)
    return Dealt(by_rank, restarted)


def _deal_in_turn(lines: list[Line]) -> Dealt[Line]:
    """The first to report a place is taken for worker 0, the second for worker 1, and so on."""
    totals = Counter(line.place for line in lines)
    reports: dict[Place, list[Line]] = {}
    workers = 1
    restarted = False
    for index, line in enumerate(lines):
        if len(reports.get(line.place, ())) == workers:  # one more than any place has had
            if _is_restart(lines[index:], reports, totals):
                reports = {place: own for place, own in reports.items() if place < line.place}
                restarted = True
            else:
                workers += 1
        reports.setdefault(line.place, []).append(line)

    by_rank: dict[int, list[Line]] = defaultdict(list)
    for place in sorted(reports):
        for rank, line in enumerate(reports[place]):
            by_rank[rank].append(line)
    return Dealt(by_rank, restarted)


def _is_restart(rest: Sequence[Line], reports: dict[Place, list[Line]], totals: Counter[Place]) -> bool:
    """Whether the first of the `rest` of the lines begins a new attempt, and is not a new worker's."""
    line = rest[0]
    front = max(reports)  # the furthest that the job has come
    latest = reports[front][0].time
    if line.time and latest and line.time <= latest:
        return False

    beyond = next((index for index, later in enumerate(rest) if later.place > front), None)
    if beyond is None:  # the log ends first
        return len(reports) > _USUAL_LAG + 1
    if all(later.place != front for later in rest[:beyond]):
        return False  # the worker at the front went on, before this one had caught up
    lag = sum(place > line.place for place in reports)
    workers = len(reports[line.place])
    return lag > _USUAL_LAG or totals[rest[beyond].place] <= workers
