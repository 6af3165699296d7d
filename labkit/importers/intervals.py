"""Arithmetic on intervals of time. Every list that comes back is in order and free of overlaps."""

from bisect import bisect_left
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeVar


class Timed(Protocol):
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


class Interval(NamedTuple):
    start: float
    end: float
    phase: str = ""


T = TypeVar("T", bound=Timed)


def starting_between(parts: list[T], start: float, end: float) -> list[T]:
    """Those of `parts`, which are sorted by their starts, that start from `start` on and before `end`."""
    key = attrgetter("start")
    return parts[bisect_left(parts, start, key=key) : bisect_left(parts, end, key=key)]


def union(parts: Iterable[Timed], phase: str = "") -> list[Interval]:
    """The time in which any of `parts` runs.

    >>> union([Interval(2, 5), Interval(0, 3)], "wait")
    [Interval(start=0, end=5, phase='wait')]
    """
    in_order = sorted(parts, key=attrgetter("start"))
    if not in_order:
        return []
    merged = []
    start, end = in_order[0].start, in_order[0].end
    for part in in_order:
        if part.start > end:
            merged.append(Interval(start, end, phase))
            start, end = part.start, part.end
        elif part.end > end:
            end = part.end
    merged.append(Interval(start, end, phase))
    return merged


def subtract(intervals: list[Interval], parts: Iterable[Timed]) -> list[Interval]:
    """What is left of `intervals`, which must not overlap, outside `parts`.

    >>> [(left.start, left.end) for left in subtract([Interval(0, 9)], [Interval(2, 5)])]
    [(0, 2), (5, 9)]
    """
    holes = union(parts)
    first_hole = 0  # those before it end before the present interval starts
    left = []
    for start, end, phase in intervals:
        while first_hole < len(holes) and holes[first_hole].end <= start:
            first_hole += 1
        for number in range(first_hole, len(holes)):
            hole = holes[number]
            if hole.start >= end:
                break
            if hole.start > start:
                left.append(Interval(start, hole.start, phase))
            start = hole.end
        if end > start:
            left.append(Interval(start, end, phase))
    return left


def overlay(*layers: list[Interval]) -> list[Interval]:
    """One lane from several, in which each hides those before it.

    >>> [span.phase for span in overlay([Interval(0, 9, "forward")], [Interval(2, 5, "wait")])]
    ['forward', 'wait', 'forward']
    """
    lane: list[Interval] = []
    for layer in layers:
        lane = sorted(subtract(lane, layer) + layer)
    return lane


def join(pieces: Iterable[Interval]) -> list[Interval]:
    """Make one interval of each run of pieces in one phase, gaps included.

    Where pieces of two phases overlap, the time goes to the one that started first.
    """
    joined: list[Interval] = []
    for piece in sorted(pieces):
        if not joined:
            joined.append(piece)
            continue
        last = joined[-1]
        if piece.end <= last.end:
            continue
        if piece.phase == last.phase:
            joined[-1] = Interval(last.start, piece.end, piece.phase)
        else:
            joined.append(Interval(max(piece.start, last.end), piece.end, piece.phase))
    return joined
