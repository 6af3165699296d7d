"""Arithmetic on stretches of time. Every list that comes back is in order and free of overlaps."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol


class Timed(Protocol):
    @property
    def start(self) -> float: ...
    @property
    def end(self) -> float: ...


class Span(NamedTuple):
    start: float
    end: float
    phase: str = ""


def union(parts: Iterable[Timed], phase: str = "") -> list[Span]:
    """The time in which any of `parts` runs.

    >>> union([Span(2, 5), Span(0, 3)], "wait")
    [Span(start=0, end=5, phase='wait')]
    """
    spans: list[Span] = []
    for start, end in sorted((part.start, part.end) for part in parts):
        if not spans or start > spans[-1].end:
            spans.append(Span(start, end, phase))
        elif end > spans[-1].end:
            spans[-1] = Span(spans[-1].start, end, phase)
    return spans


def subtract(spans: list[Span], parts: Iterable[Timed]) -> list[Span]:
    """What is left of `spans`, which must not overlap, outside `parts`."""
    holes, first, left = union(parts), 0, []
    for start, end, phase in spans:
        while first < len(holes) and holes[first].end <= start:
            first += 1
        for number in range(first, len(holes)):
            if holes[number].start >= end:
                break
            left.append(Span(start, holes[number].start, phase))
            start = holes[number].end
        left.append(Span(start, end, phase))
    return [span for span in left if span.end > span.start]


def overlay(*layers: list[Span]) -> list[Span]:
    """One lane from several, in which each hides those before it.

    >>> [span.phase for span in overlay([Span(0, 9, "forward")], [Span(2, 5, "wait")])]
    ['forward', 'wait', 'forward']
    """
    lane: list[Span] = []
    for layer in layers:
        lane = sorted(subtract(lane, layer) + layer)
    return lane


def join(pieces: Iterable[Span]) -> list[Span]:
    """Make one span of each run of pieces in one phase, gaps included. Of two at once, the earlier counts."""
    spans: list[Span] = []
    for start, end, phase in sorted(pieces):
        if not spans:
            spans.append(Span(start, end, phase))
        elif end > (last := spans[-1]).end:
            if phase == last.phase:
                spans[-1] = Span(last.start, end, phase)
            else:
                spans.append(Span(max(start, last.end), end, phase))
    return spans
