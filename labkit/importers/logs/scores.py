"""A job's epochs and validations, from the scores in its logs."""

import math
from bisect import bisect_right
from collections import defaultdict
from typing import NamedTuple

from labkit.importers.imported import Epoch, ImportedRun, Metric
from labkit.importers.logs.attempts import deal
from labkit.importers.logs.log import Log, Place, Score

_LOSSES = ("loss", "cross-entropy", "nll-loss", "ce")
_ACCURACIES = ("accuracy", "acc")


def loss_in(metrics: dict[str, float]) -> float:
    return next((metrics[name] for name in _LOSSES if name in metrics), math.nan)


class Scores:
    """The scores of all workers, less those that a restart undid."""

    def __init__(self, logs: list[Log]):
        self.workers = 0  # that report one
        # By stage, place and name, a value from each worker
        self._values: dict[str, dict[Place, dict[str, list[float]]]] = {"train": {}, "validation": {}}
        for log in logs:
            for (stage, name), scores in _by_metric(log.scores).items():
                by_rank, _ = deal(scores)
                self.workers = max(self.workers, max(by_rank) + 1)
                for score in (score for own in by_rank.values() for score in own):
                    values = self._values[stage].setdefault(score.place, defaultdict(list))
                    values[name].append(score.metrics[name])

    def of(self, stage: str) -> dict[Place, dict[str, float]]:
        """In order, and as means over the workers."""
        return {
            place: {name: sum(values) / len(values) for name, values in metrics.items()}
            for place, metrics in sorted(self._values[stage].items())
        }

    def epoch_seconds(self) -> dict[int, float]:
        """Of the epochs whose training was timed."""
        training = self.of("train").items()
        return {epoch: metrics["seconds"] for (epoch, _), metrics in training if "seconds" in metrics}


def _by_metric(scores: list[Score]) -> dict[tuple[str, str], list[Score]]:
    """A worker may print a line for each metric, so only the lines of one metric can count workers."""
    by_metric = defaultdict(list)
    for score in scores:
        for name in score.metrics:
            by_metric[score.stage, name].append(score)
    return by_metric


class Moment(NamedTuple):
    seconds: float
    step: int


class Clock:
    """Tells when training had come to a place."""

    def __init__(self, ends: dict[Place, Moment]):
        self._places = sorted(ends)
        self._ends = [Moment(0.0, 0), *(ends[place] for place in self._places)]

    @classmethod
    def of_epochs(cls, scores: Scores, run: ImportedRun) -> "Clock":
        """For a log with no steps. If it does not time its epochs either, each takes 1."""
        epochs = sorted({epoch for epoch, _ in [*scores.of("train"), *scores.of("validation")]})
        seconds = scores.epoch_seconds()
        if not seconds:
            run.data["unknown"] = ["times"]
            run.limits.append("The log gives no times, so `time` counts epochs.")
        ends = {}
        time = 0.0
        for epoch in epochs:
            time += seconds.get(epoch, 0.0) if seconds else 1.0
            ends[epoch, 0.0] = Moment(time, epoch)
        return cls(ends)

    def at(self, place: Place) -> Moment:
        return self._ends[bisect_right(self._places, place)]


def epochs(scores: Scores, clock: Clock) -> list[Epoch]:
    """Those with a validation, each with its last. If none has any, those with a training loss."""
    losses = {epoch: loss_in(metrics) for (epoch, _), metrics in scores.of("train").items()}
    validations = {epoch: metrics for (epoch, _), metrics in scores.of("validation").items()}
    rows = []
    for epoch in validations or [epoch for epoch, loss in losses.items() if not math.isnan(loss)]:
        metrics = validations.get(epoch, {})
        accuracy = next((metrics[name] for name in _ACCURACIES if name in metrics), math.nan)
        top_k = next((value for name, value in metrics.items() if name.startswith("top_k")), math.nan)
        time, _ = clock.at((epoch, math.inf))
        rows.append(Epoch(epoch, time, losses.get(epoch, math.nan), accuracy, top_k))
    return _as_shares(rows)


def _as_shares(rows: list[Epoch]) -> list[Epoch]:
    """Some scripts print their accuracy in percent."""
    if any(row.accuracy > 1 for row in rows):
        return [
            row._replace(accuracy=row.accuracy / 100, top_k_accuracy=row.top_k_accuracy / 100) for row in rows
        ]
    return rows


def validation_metrics(scores: Scores, clock: Clock) -> list[Metric]:
    """All of a validation that an epoch's row has no column for."""
    rows = []
    for place, metrics in scores.of("validation").items():
        time, step = clock.at(place)
        for name, value in metrics.items():
            if name not in _ACCURACIES and not name.startswith("top_k"):
                ours = "loss" if name in _LOSSES else name
                rows.append(Metric(0, step, time, f"validation_{ours}", value))
    return rows
