"""A job, from its Speedometer logs.

Each Speed line becomes one step, which stands for all the batches since the line before and lasts
samples / speed. The steps lie end to end, so that a record's throughput is the speed that was logged.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from labkit.errors import DataError
from labkit.importers.files import rank_in_name
from labkit.importers.imported import US_PER_SECOND, Epoch, ImportedRun, RankSteps, Step, commonest
from labkit.importers.log_lines import Log, Reading

SOURCE = "Speedometer log"

_LOSSES = ("loss", "cross-entropy", "nll-loss", "ce")
_MOST_SAMPLES = 2**31 - 1  # that a record's column holds
_MOST_ERROR = 0.5  # of a batch size that is worked out, so that rounding makes it right


class _Window(NamedTuple):
    """A Speed line, and the number of batches that it was measured over."""

    line: Reading
    batches: int


def join_logs(logs: list[Log]) -> ImportedRun:
    run = ImportedRun(SOURCE, {}, [limit for log in logs for limit in log.limits])
    lines: dict[int, list[Reading]] = {}
    for log in logs:
        for rank, readings in _by_rank(log, run).items():
            if rank in lines:
                raise DataError(
                    f"{run.workers[rank].path} and {log.path} seem to be logs of different jobs: pick one. "
                    "If each is one worker's, name them rank0.log, rank1.log and so on."
                )
            lines[rank] = readings
            run.workers[rank] = RankSteps(log.path, rank, [])
    windows = {rank: _windows(readings) for rank, readings in lines.items()}
    run.batch_size = _batch_size(windows.values())
    places = sorted({(line.epoch, line.batch) for readings in lines.values() for line in readings})
    numbers = {place: number for number, place in enumerate(places)}
    for rank, worker in run.workers.items():
        time = 0.0
        for line, batches in windows[rank]:
            samples = min(batches * (run.batch_size or 1), _MOST_SAMPLES)
            step = Step(
                number=numbers[line.epoch, line.batch],
                start=time,
                end=time + samples / line.speed * US_PER_SECOND,
                samples=samples,
                epoch=line.epoch,
                loss=_loss(line.metrics),
                lr=line.metrics.get("lr", math.nan),
            )
            worker.steps.append(step)
            time = step.end
    run.epochs = _epochs(logs, run)
    run.limits += [
        "A log gives speeds only: it cannot tell computing from loading data or waiting.",
        "Each step stands for all the batches of one Speed line, and time runs only during those.",
        f"The batch size, {run.batch_size}, is worked out from the speeds and the time stamps."
        if run.batch_size
        else "The batch size is unknown and taken as 1: speeds are right, but times are too short.",
    ]
    return run


def _by_rank(log: Log, run: ImportedRun) -> dict[int, list[Reading]]:
    """Each worker's readings in order. Lines without ranks are dealt out in the order they were printed."""
    ranked = [line for line in log.readings if line.rank is not None]
    if ranked and len(ranked) < len(log.readings):
        run.limits.append(f"Speed lines without a rank were left out of {log.path.name}, as others have one.")
    seen: Counter[tuple[int, int]] = Counter()
    ranks: dict[int, dict[tuple[int, int], Reading]] = defaultdict(dict)
    for line in ranked or log.readings:
        place = line.epoch, line.batch
        rank = seen[place] if line.rank is None else line.rank
        seen[place] += 1
        if place in ranks[rank]:
            run.limits.append(f"{log.path.name} repeats batches, as after a restart; the last lines count.")
        ranks[rank][place] = line
    named = rank_in_name(log.path)
    if not ranked and len(ranks) == 1 and named is not None:
        ranks = {named: ranks[0]}
    elif not ranked:
        run.data = {"ranks_known": False}
        run.limits.append(
            f"The lines carry no ranks, so workers cannot be told apart. Their number, {len(ranks)}, is how "
            "often a batch is reported."
        )
    return {rank: [lines[place] for place in sorted(lines)] for rank, lines in ranks.items()}


def _windows(readings: list[Reading]) -> list[_Window]:
    interval = commonest(b.batch - a.batch for a, b in pairwise(readings) if a.epoch == b.epoch)
    windows: list[_Window] = []
    for before, line in zip([None, *readings], readings, strict=False):
        if line.first is None:
            batches = interval or line.batch
        else:  # a Speedometer that does not reset its metrics starts every range at 0
            reported = before.batch if before and before.epoch == line.epoch else 0
            batches = line.batch - max(line.first, reported)
        windows.append(_Window(line, max(batches, 1)))
    return windows


def _batch_size(workers: Iterable[list[_Window]]) -> int | None:
    """Seconds between lines = batches * batch size / speed. None unless the stamps are fine enough."""
    seconds = per_sample = 0.0
    ticks = {}  # errors in the stamps cancel along an epoch, but for those at its two ends
    for number, windows in enumerate(workers):
        for (before, _), (line, batches) in pairwise(windows):
            follows = line.epoch == before.epoch and line.batch == before.batch + batches
            if follows and before.time and line.time:
                seconds += (line.time - before.time).total_seconds()
                per_sample += batches / line.speed
                has_milliseconds = line.time.microsecond or before.time.microsecond
                ticks[number, line.epoch] = 1e-3 if has_milliseconds else 1.0
    if not per_sample or sum(ticks.values()) / per_sample > _MOST_ERROR:
        return None
    size = round(seconds / per_sample)
    return size if 1 <= size <= _MOST_SAMPLES else None


def _epochs(logs: list[Log], run: ImportedRun) -> list[Epoch]:
    """The training loss and the validation scores, as means over the workers that report them."""
    scores: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for epoch, stage, metrics in (score for log in logs for score in log.scores):
        for name, value in metrics.items():
            scores[epoch, stage][name].append(value)
    ends: dict[int, float] = defaultdict(float)
    for step in (step for worker in run.workers.values() for step in worker.steps):
        ends[step.epoch] = max(ends[step.epoch], step.end / US_PER_SECOND)
    rows = []
    time = 0.0
    for epoch in sorted({epoch for epoch, _ in scores} | ends.keys()):
        train = _means(scores[epoch, "train"])
        validation = _means(scores[epoch, "validation"])
        top_k = next((value for name, value in validation.items() if name.startswith("top_k")), math.nan)
        accuracy = validation.get("accuracy", validation.get("acc", math.nan))
        time = max(time, ends[epoch])
        rows.append(Epoch(epoch, time, _loss(train), accuracy, top_k))
    validated = [row for row in rows if scores[row.epoch, "validation"]]
    return validated or [row for row in rows if not math.isnan(row.loss)]


def _means(metrics: dict[str, list[float]]) -> dict[str, float]:
    return {name: sum(values) / len(values) for name, values in metrics.items()}


def _loss(metrics: dict[str, float]) -> float:
    return next((metrics[name] for name in _LOSSES if name in metrics), math.nan)
