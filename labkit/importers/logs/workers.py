"""Whose readings a job's logs hold."""

import math
from dataclasses import replace
from pathlib import Path

from labkit.errors import DataError
from labkit.importers.files import rank_in_name
from labkit.importers.imported import ImportedRun
from labkit.importers.logs.attempts import deal
from labkit.importers.logs.log import Log, Place, Reading


def of_each_worker(logs: list[Log], run: ImportedRun) -> dict[int, list[Reading]]:
    """By rank, from logs in which each worker reports for itself."""
    readings: dict[int, list[Reading]] = {}
    paths: dict[int, Path] = {}
    for log in logs:
        # A log with scores alone still shows whose it is.
        by_rank = _by_rank(log, run) if log.readings else {rank_in_name(log.path) or 0: []}
        for rank, own in by_rank.items():
            if paths.setdefault(rank, log.path) != log.path:
                raise DataError(
                    f"{paths[rank]} and {log.path} seem to be logs of different jobs: pick one. "
                    "If each is one worker's, name them rank0.log, rank1.log and so on."
                )
            readings[rank] = own
    return readings


def _by_rank(log: Log, run: ImportedRun) -> dict[int, list[Reading]]:
    by_rank, restarted = deal(log.readings)
    if restarted:
        run.limits.append(f"{log.path.name} repeats batches, as after a restart; the last lines count.")

    has_rank = [reading.rank is not None for reading in log.readings]
    named = rank_in_name(log.path)
    if any(has_rank):
        if not all(has_rank):
            run.limits.append(
                f"Speed lines without a rank were left out of {log.path.name}, as others have one."
            )
    elif len(by_rank) == 1 and named is not None:
        return {named: by_rank[0]}
    else:
        run.data["ranks_known"] = False
        run.limits.append(
            f"The lines carry no ranks, so workers cannot be told apart. Their number, {len(by_rank)}, is "
            "how often a batch is reported."
        )
    return by_rank


def of_whole_job(logs: list[Log], run: ImportedRun) -> list[Reading]:
    """From logs whose lines are for all workers. Several ranks may print a line, in one file or more."""
    in_order = sorted((log for log in logs if log.readings), key=lambda log: log.readings[0].place)
    _check_one_job(in_order)
    by_rank, restarted = deal([reading for log in in_order for reading in log.readings])
    if restarted:
        run.limits.append("The log repeats steps, as after a restart; the last lines count.")

    merged: dict[Place, Reading] = {}
    for reading in (reading for own in by_rank.values() for reading in own):
        known = merged.get(reading.place, reading)
        merged[reading.place] = replace(reading, metrics=known.metrics | reading.metrics)
    return [merged[place] for place in sorted(merged)]


def _check_one_job(logs: list[Log]) -> None:
    """Logs that begin at one step must be those of one attempt's ranks, which all print the same losses."""
    first_to_begin: dict[Place, Log] = {}
    for log in logs:
        other = first_to_begin.setdefault(log.readings[0].place, log)
        losses = {reading.place: reading.metrics.get("loss", math.nan) for reading in other.readings}
        for reading in log.readings:
            difference = reading.metrics.get("loss", math.nan) - losses.get(reading.place, math.nan)
            if other is not log and abs(difference) > 0:
                raise DataError(f"{other.path} and {log.path} seem to be logs of different jobs: pick one.")
