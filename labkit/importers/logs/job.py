"""A job, from its logs.

Each line of figures becomes one step, which stands for all the batches since the line before. The steps lie
end to end, so that a record's throughput is the speed that was logged.
"""

import math

from labkit.errors import DataError
from labkit.importers.files import MAX_RANKS
from labkit.importers.imported import US_PER_SECOND, ImportedRun, Metric, RankSteps, Step, commonest, listed
from labkit.importers.logs import scores, trainer, workers
from labkit.importers.logs.log import Log, Place, Reading
from labkit.importers.logs.scores import Clock, Moment
from labkit.importers.logs.windows import (
    Window,
    batch_size_by_stamps,
    extents,
    windows_of_job,
    windows_of_worker,
)


def join_logs(logs: list[Log]) -> ImportedRun:
    logs, limits = _of_the_training(logs)
    run = ImportedRun(logs[0].source, {}, limits)
    found = scores.Scores(logs)
    add_steps = _add_whole_job if logs[0].of_whole_job else _add_each_worker
    ends = add_steps(run, logs)

    if ends:
        clock = Clock(ends)
        run.limits += [
            "A log cannot tell computing from loading data or waiting.",
            "Each step stands for all the batches of one line, and time runs only during those.",
        ]
    else:
        clock = Clock.of_epochs(found, run)
        run.limits.append("The log has no lines of speed, so it gives scores and no steps.")
        for rank in range(found.workers):
            run.workers.setdefault(rank, RankSteps(logs[0].path, rank, []))
    if logs[0].has_epochs:
        run.epochs = scores.epochs(found, clock)
    run.metrics += scores.validation_metrics(found, clock)
    return run


def _of_the_training(logs: list[Log]) -> tuple[list[Log], list[str]]:
    """The logs that count, which are all of one format, and the limits of what they tell."""
    skipped = []
    if any(log.readings for log in logs):
        skipped = [f"Skipped {log.path.name}: it has no steps." for log in logs if not log.readings]
        logs = [log for log in logs if log.readings]
    if any(log.source == trainer.STATE_SOURCE for log in logs):  # it has all that the Trainer printed
        logs = [log for log in logs if log.source != trainer.PRINTED_SOURCE]
    one_of_each = {log.source: log.path for log in logs}
    if len(one_of_each) > 1:
        files = listed(f"{path} ({source})" for source, path in one_of_each.items())
        raise DataError(f"{files} seem to be logs of different jobs: pick one.")
    return logs, [limit for log in logs for limit in log.limits] + skipped


def _add_each_worker(run: ImportedRun, logs: list[Log]) -> dict[Place, Moment]:
    """Give each worker its steps. Return when the last worker reached each place."""
    readings = workers.of_each_worker(logs, run)
    windows = {rank: windows_of_worker(own) for rank, own in readings.items()}
    every_line = [line for own in readings.values() for line in own]
    run.batch_size = batch_size_by_stamps(windows.values())
    if run.batch_size:
        run.limits.append(
            f"The batch size, {run.batch_size}, is worked out from the speeds and the time stamps."
        )
    elif not all(line.batch_size for line in every_line):
        run.limits.append(
            "The batch size is unknown and taken as 1: speeds are right, but times are too short."
        )

    numbers = {place: number for number, place in enumerate(sorted({line.place for line in every_line}))}
    ends: dict[Place, Moment] = {}
    for rank, own in windows.items():
        steps = _steps(own, numbers, run.batch_size or 1)
        run.workers[rank] = RankSteps(logs[0].path, rank, steps)
        for (line, _), step in zip(own, steps, strict=True):
            end = Moment(step.end / US_PER_SECOND, step.number)
            ends[line.place] = max(end, ends.get(line.place, end))
    return ends


def _add_whole_job(run: ImportedRun, logs: list[Log]) -> dict[Place, Moment]:
    """Give rank 0 the steps of all workers together. Return when they reached each place."""
    readings = workers.of_whole_job(logs, run)
    global_batch_size = commonest(line.batch_size for line in readings)
    steps = _steps(
        windows_of_job(readings), {line.place: line.batch for line in readings}, global_batch_size or 1
    )
    size = next((log.workers for log in logs if 0 < (log.workers or 0) <= MAX_RANKS), None)
    run.workers[0] = RankSteps(logs[0].path, 0, steps, world_size=size or 0)
    run.data["whole_job"] = True
    run.limits.append("The log's figures are for the whole job, so rank 0's rows stand for all workers.")
    if not size:
        run.limits.append("The log does not give the number of workers.")
    elif global_batch_size and round(global_batch_size) % size == 0:
        run.batch_size = round(global_batch_size) // size
    if readings:
        _note_what_is_unknown(run, readings)

    ends = {}
    for line, step in zip(readings, steps, strict=True):
        time = step.end / US_PER_SECOND
        ends[line.place] = Moment(time, step.number)
        others = {name: value for name, value in line.metrics.items() if name not in ("loss", "lr")}
        run.metrics += [Metric(0, step.number, time, name, value) for name, value in others.items()]
    return ends


def _note_what_is_unknown(run: ImportedRun, readings: list[Reading]) -> None:
    unknown = []
    if not any(line.speed or line.batch_seconds for line in readings):
        unknown.append("times")
        run.limits.append("The log gives no times, so the throughput is unknown and times count batches.")
    if not any(line.batch_size for line in readings):
        unknown.append("samples")
        run.limits.append(
            "The log gives no batch size, so the throughput is unknown and `samples` counts batches."
        )
    run.data["unknown"] = unknown


def _steps(windows: list[Window], numbers: dict[Place, int], batch_size: float) -> list[Step]:
    steps = []
    time = 0.0
    for (line, _), (samples, seconds) in zip(windows, extents(windows, batch_size), strict=True):
        step = Step(
            number=numbers[line.place],
            start=time,
            end=time + seconds * US_PER_SECOND,
            samples=samples,
            epoch=line.epoch,
            loss=scores.loss_in(line.metrics),
            lr=line.metrics.get("lr", math.nan),
        )
        steps.append(step)
        time = step.end
    return steps
