"""The batches that each line of a log stands for, and how many samples and seconds those took."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from labkit.importers.imported import INT32_END, commonest
from labkit.importers.logs.log import Reading

_MOST_ERROR = 0.5  # of a batch size that is worked out, so that rounding makes it right


class Window(NamedTuple):
    """A line, and the number of batches that it was measured over."""

    line: Reading
    batches: int


class Extent(NamedTuple):
    samples: int
    seconds: float


def windows_of_worker(readings: list[Reading]) -> list[Window]:
    """For a log that counts batches within each epoch."""
    interval = commonest(b.batch - a.batch for a, b in pairwise(readings) if a.epoch == b.epoch)
    windows = []
    for before, line in zip([None, *readings], readings, strict=False):
        if line.first is None:
            batches = interval or line.batch
        else:  # a Speedometer that does not reset its metrics starts every range at 0
            reported = before.batch if before and before.epoch == line.epoch else 0
            batches = line.batch - max(line.first, reported)
        windows.append(Window(line, max(batches, 1)))
    return windows


def windows_of_job(readings: list[Reading]) -> list[Window]:
    """For a log that counts steps from the job's start. It may itself start later, after a resume."""
    gaps = [b.batch - a.batch for a, b in pairwise(readings)]
    first = [min(line.batch, commonest(gaps) or line.batch) for line in readings[:1]]
    return [Window(line, max(batches, 1)) for line, batches in zip(readings, first + gaps, strict=True)]


def extents(windows: list[Window], batch_size: float) -> list[Extent]:
    """`batch_size` is for lines that give none. A line with no time takes the usual, or else 1 a batch."""
    paces = [_batch_seconds(line, batch_size) for line, _ in windows]
    usual = median([pace for pace in paces if pace] or [1.0])
    found = []
    for (line, batches), pace in zip(windows, paces, strict=True):
        exact = batches * (line.batch_size or batch_size)
        samples = min(max(round(exact), 1), INT32_END - 1)
        found.append(Extent(samples, batches * (pace or usual) * samples / exact))  # which keeps the speed
    return found


def _batch_seconds(line: Reading, batch_size: float) -> float | None:
    return (line.batch_size or batch_size) / line.speed if line.speed else line.batch_seconds


def batch_size_by_stamps(workers: Iterable[list[Window]]) -> int | None:
    """Seconds between lines = batches * batch size / speed. None unless the stamps are fine enough."""
    seconds = per_sample = 0.0
    ticks = {}  # errors in the stamps cancel along an epoch, but for those at its two ends
    for number, windows in enumerate(workers):
        for before, line, batches in _timed_pairs(windows):
            if before.time and line.time and line.speed:
                seconds += (line.time - before.time).total_seconds()
                per_sample += batches / line.speed
                has_milliseconds = line.time.microsecond or before.time.microsecond
                ticks[number, line.epoch] = 1e-3 if has_milliseconds else 1.0
    if not per_sample or sum(ticks.values()) / per_sample > _MOST_ERROR:
        return None
    size = round(seconds / per_sample)
    return size if 1 <= size < INT32_END else None


def batch_size_by_epochs(windows: list[Window], epoch_seconds: dict[int, float]) -> int | None:
    """That which makes an epoch's lines last as long as it did. If they omit batches, it is too large."""
    per_sample: dict[int, float] = defaultdict(float)
    for line, batches in windows:
        if line.speed and line.epoch in epoch_seconds:
            per_sample[line.epoch] += batches / line.speed
    sizes = [epoch_seconds[epoch] / seconds for epoch, seconds in per_sample.items()]
    plausible = [size for size in sizes if 1 <= size < INT32_END]
    return round(median(plausible)) if plausible else None


def _timed_pairs(windows: list[Window]) -> list[tuple[Reading, Reading, int]]:
    """Each line that directly follows another, with that one and the batches between them."""
    return [
        (before, line, batches)
        for (before, _), (line, batches) in pairwise(windows)
        if line.epoch == before.epoch and line.batch == before.batch + batches
    ]
