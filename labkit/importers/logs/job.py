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
    batch_size_by_epochs,
    batch_size_by_stamps,
    extents,
    windows_of_job,
    windows_of_worker,
)


def join_logs(logs: list[Log]) -> ImportedRun:
    logs, limits = _of_the_training(logs)
    run = ImportedRun(logs[0].source, {}, limits)
    found = scores.Scores(logs)
    if logs[0].of_whole_job:
        ends = _add_whole_job(run, logs)
    else:
        ends = _add_each_worker(run, logs, epoch_seconds=found.epoch_seconds())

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
    for log in logs:
        if log.readings and not math.isfinite(loss := log.readings[-1].metrics.get("loss", 0)):
            run.limits.append(f"The last loss in {log.path.name} is {loss}, so the job may have diverged.")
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


def _add_each_worker(
    run: ImportedRun, logs: list[Log], epoch_seconds: dict[int, float]
) -> dict[Place, Moment]:
    """Give each worker its steps. Return when the last worker reached each place."""
    readings = workers.of_each_worker(logs, run)
    windows = {rank: windows_of_worker(own) for rank, own in readings.items()}
    every_line = [line for own in readings.values() for line in own]
    batch_size = _find_batch_size(run, list(windows.values()), epoch_seconds)

    numbers = {place: number for number, place in enumerate(sorted({line.place for line in every_line}))}
    ends: dict[Place, Moment] = {}
    for rank, own in windows.items():
        steps = _steps(own, numbers, batch_size)
        run.workers[rank] = RankSteps(logs[0].path, rank, steps)
        for (line, _), step in zip(own, steps, strict=True):
            end = Moment(step.end / US_PER_SECOND, step.number)
            ends[line.place] = max(end, ends.get(line.place, end))
    return ends


def _find_batch_size(run: ImportedRun, windows: list[list[Window]], epoch_seconds: dict[int, float]) -> int:
    """It decides how long a line lasts that gives only a speed. The run gets it only if it is exact."""
    if all(line.batch_size for own in windows for line, _ in own):
        return 1  # no line will use it
    if size := batch_size_by_stamps(windows):
        run.batch_size = size
        run.limits.append(f"The batch size, {size}, is worked out from the speeds and the time stamps.")
    elif size := batch_size_by_epochs(windows[0], epoch_seconds):
        run.limits.append(
            "The batch size is unknown, so steps are stretched to fill the times of their epochs."
        )
    else:
        run.limits.append(
            "The batch size is unknown and taken as 1: speeds are right, but times are too short."
        )
    return size or 1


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
