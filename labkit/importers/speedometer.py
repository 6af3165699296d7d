"""A job, from its Speedometer logs.

Each Speed line becomes one step, which stands for all the batches since the line before and lasts
samples / speed. The steps lie end to end, so that a record's throughput is the speed that was logged.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from labkit.errors import DataError
from labkit.importers.files import rank_in_name
from labkit.importers.imported import Epoch, ImportedRun, RankSteps, Step, commonest
from labkit.importers.log_lines import Log, Reading

SOURCE = "Speedometer log"

_LOSSES = ("loss", "cross-entropy", "nll-loss", "ce")
_Stretch = tuple[Reading, int]  # a reading, and the number of batches that it covers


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
            lines[rank], run.workers[rank] = readings, RankSteps(log.path, rank, [])
    stretches = {rank: _stretches(readings) for rank, readings in lines.items()}
    run.batch_size = _batch_size(stretches.values())
    places = sorted({(line.epoch, line.batch) for readings in lines.values() for line in readings})
    numbers = {place: number for number, place in enumerate(places)}
    for rank, worker in run.workers.items():
        time = 0.0
        for line, batches in stretches[rank]:
            samples = min(batches * (run.batch_size or 1), 2**31 - 1)
            start, time = time, time + samples / line.speed * 1e6
            number, lr = numbers[line.epoch, line.batch], line.metrics.get("lr", math.nan)
            worker.steps.append(Step(number, start, time, samples, line.epoch, _loss(line.metrics), lr))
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
    if not ranked and len(ranks) == 1 and (named := rank_in_name(log.path)) is not None:
        ranks = {named: ranks[0]}
    elif not ranked:
        run.data = {"ranks_known": False}
        run.limits.append(
            f"The lines carry no ranks, so workers cannot be told apart. Their number, {len(ranks)}, is how "
            "often a batch is reported."
        )
    return {rank: [lines[place] for place in sorted(lines)] for rank, lines in ranks.items()}


def _stretches(readings: list[Reading]) -> list[_Stretch]:
    interval = commonest(b.batch - a.batch for a, b in pairwise(readings) if a.epoch == b.epoch)
    stretches: list[_Stretch] = []
    for before, line in zip([None, *readings], readings, strict=False):
        if line.first is None:
            batches = interval or line.batch
        else:  # a Speedometer that does not reset its metrics starts every range at 0
            batches = line.batch - max(
                line.first, before.batch if before and before.epoch == line.epoch else 0
            )
        stretches.append((line, max(batches, 1)))
    return stretches


def _batch_size(workers: Iterable[list[_Stretch]]) -> int | None:
    """Seconds between lines = batches * batch size / speed. None unless the stamps are fine enough."""
    seconds = per_sample = 0.0
    ticks = {}  # errors in the stamps cancel along an epoch, but for those at its two ends
    for number, stretches in enumerate(workers):
        for (before, _), (line, batches) in pairwise(stretches):
            if (
                before.time
                and line.time
                and (before.epoch, before.batch + batches) == (line.epoch, line.batch)
            ):
                seconds += (line.time - before.time).total_seconds()
                per_sample += batches / line.speed
                ticks[number, line.epoch] = 1e-3 if line.time.microsecond or before.time.microsecond else 1.0
    if not per_sample or sum(ticks.values()) / per_sample > 0.5:
        return None
    return size if 1 <= (size := round(seconds / per_sample)) < 2**31 else None


def _epochs(logs: list[Log], run: ImportedRun) -> list[Epoch]:
    """The training loss and the validation scores, as means over the workers that report them."""
    scores: dict[tuple[int, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for epoch, stage, metrics in (score for log in logs for score in log.scores):
        for name, value in metrics.items():
            scores[epoch, stage][name].append(value)
    ends: dict[int, float] = defaultdict(float)
    for step in (step for worker in run.workers.values() for step in worker.steps):
        ends[step.epoch] = max(ends[step.epoch], step.end / 1e6)
    rows, time = [], 0.0
    for epoch in sorted({epoch for epoch, _ in scores} | ends.keys()):
        train, validation = (
            {name: sum(values) / len(values) for name, values in scores[epoch, stage].items()}
            for stage in ("train", "validation")
        )
        top_k = next((value for name, value in validation.items() if name.startswith("top_k")), math.nan)
        accuracy = validation.get("accuracy", validation.get("acc", math.nan))
        time = max(time, ends[epoch])
        rows.append(Epoch(epoch, time, _loss(train), accuracy, top_k))
    validated = [row for row in rows if scores[row.epoch, "validation"]]
    return validated or [row for row in rows if not math.isnan(row.loss)]


def _loss(metrics: dict[str, float]) -> float:
    return next((metrics[name] for name in _LOSSES if name in metrics), math.nan)
