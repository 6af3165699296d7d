"""The history of Hugging Face's Trainer: a row for every so many steps, for each evaluation, and for the end.

`trainer_state.json` holds the rows, and the Trainer also prints them, but without their steps:

{'loss': 2.5, 'grad_norm': 1.2, 'learning_rate': 5e-05, 'epoch': 0.4}
"""

import json
import math
import re
from collections import defaultdict
from typing import Any

from labkit.errors import DataError
from labkit.importers.imported import INT32_END
from labkit.importers.lines import NUMBER, is_plausible
from labkit.importers.logs.log import Log, Reading, Score

STATE_SOURCE = "Trainer state"
STATE_SIGN = re.compile(r'\A\s*\{(?s:.*?)"log_history"\s*:')
PRINTED_SOURCE = "Trainer log"
PRINTED_SIGN = re.compile(r"\{'(?:loss|eval_loss|train_runtime)': [^{}]*'epoch': ")

_Row = dict[str, float]

_DICT = re.compile(r"\{'[^{}]*\}")
_ITEM = re.compile(rf"'([^']+)': '?({NUMBER})'?(?=[,}}])")  # from version 5 on, numbers are in quotes
_METRICS = {"loss": "loss", "learning_rate": "lr", "grad_norm": "grad_norm"}
_TIMING = ("runtime", "per_second", "preparation_time")
_RESUMED = 0.8  # a closing `train_loss` below this share of the rows' mean is a sign of a resume


def read_state(log: Log, lines: list[str]) -> None:
    try:
        state = json.loads("\n".join(lines))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DataError(f"{log.path}, {place}: this is not JSON, or is cut off ({error.msg}).") from None
    history = state.get("log_history")
    if not (isinstance(history, list) and all(isinstance(row, dict) for row in history)):
        raise DataError(f"{log.path}: log_history should be a list of objects, as the Trainer writes it.")
    rows = [_numbers(row) for row in history]
    _read_rows(log, [row for row in rows if "step" in row], _numbers(state).get("max_steps"))


def read_printed(log: Log, lines: list[str]) -> None:
    rows: list[_Row] = []
    for printed in _DICT.findall("\n".join(lines)):
        row = {name: float(value) for name, value in _ITEM.findall(printed)}
        if "epoch" not in row or rows[-1:] == [row]:  # a script's own logger may print it again
            continue
        if "loss" in row and rows and row["epoch"] < rows[-1]["epoch"]:
            log.limits.append(f"{log.path.name} repeats batches, as after a restart; the last lines count.")
            rows = [earlier for earlier in rows if earlier["epoch"] < row["epoch"]]
        rows.append(row)

    lines_of_loss = 0
    for row in rows:
        lines_of_loss += "loss" in row
        row["step"] = lines_of_loss
    _read_rows(log, rows, planned_steps=None)
    log.limits.append(
        "The Trainer prints no step numbers, so steps count its lines. trainer_state.json has them."
    )


def _numbers(row: dict[str, Any]) -> _Row:
    return {name: value for name, value in row.items() if isinstance(value, int | float)}


def _read_rows(log: Log, rows: list[_Row], planned_steps: float | None) -> None:
    log.of_whole_job = True
    if not all(0 <= row["step"] < INT32_END and 0 <= row.get("epoch", 0) < INT32_END for row in rows):
        raise DataError(f"{log.path}: each row's step and epoch should be from 0 to {INT32_END - 1:,}.")
    closing = next((row for row in reversed(rows) if "train_samples_per_second" in row), None)
    training = [row for row in rows if "loss" in row]
    if closing and not training:  # the run was shorter than `logging_steps`
        closing["step"] = closing["step"] or 1
        training = [closing | {"loss": closing.get("train_loss", math.nan)}]

    for row in training:
        metrics = {ours: row[theirs] for theirs, ours in _METRICS.items() if theirs in row}
        log.readings.append(Reading(int(row["step"]), _epoch(row), metrics=metrics))
    log.scores = _training_losses(log.readings) + [score for row in rows for score in _evaluation(row)]
    if closing and _was_resumed(closing, training):
        log.limits.append(
            f"The train_loss in {log.path.name} is far below the logged losses, as after a resume. "
            "Its train_runtime then covers only part of the steps, so it was not used."
        )
    elif closing and is_plausible(closing.get("train_runtime", 0)):
        _time_by_closing_row(log, closing, training, planned_steps)
    else:
        _time_by_rows(log.readings, training)


def _epoch(row: _Row) -> int:
    """The Trainer counts the epochs done, so 1.0 is the end of epoch 0."""
    return max(math.ceil(round(row.get("epoch", 0), 6)) - 1, 0)


def _training_losses(readings: list[Reading]) -> list[Score]:
    losses = defaultdict(list)
    for reading in readings:
        losses[reading.epoch].append(reading.metrics["loss"])
    return [Score("train", {"loss": sum(own) / len(own)}, epoch) for epoch, own in losses.items()]


def _evaluation(row: _Row) -> list[Score]:
    names = [name for name in row if name.startswith("eval_") and not name.endswith(_TIMING)]
    metrics = {name.removeprefix("eval_"): row[name] for name in names}
    return [Score("validation", metrics, _epoch(row), row["step"])] if metrics else []


def _time_by_closing_row(log: Log, closing: _Row, training: list[_Row], planned_steps: float | None) -> None:
    """It times the whole run, so every step gets the mean."""
    runtime = closing["train_runtime"]
    steps = closing["step"] or 1
    # Its rates divide what was planned by the time, even if the run stopped early. Before version 4.7 it
    # had one rate, which was named for samples and counted steps.
    samples = closing["train_samples_per_second"] * runtime if "train_steps_per_second" in closing else 0
    batch_size = samples / max(planned_steps or 0, steps)
    for reading in log.readings:
        reading.batch_seconds = runtime / steps
        reading.batch_size = batch_size if is_plausible(batch_size) else None
    log.limits.append("The Trainer times only the whole run, evaluations included, so all steps look alike.")


def _was_resumed(closing: _Row, training: list[_Row]) -> bool:
    """After a resume, the Trainer sums the losses of the last attempt only, but divides them by all steps."""
    total = 0.0
    done = 0.0  # epochs
    for row in training:
        total += row["loss"] * (row.get("epoch", 0) - done)
        done = row.get("epoch", 0)
    return 0 < closing.get("train_loss", 0) * closing.get("epoch", 0) < _RESUMED * total


def _time_by_rows(readings: list[Reading], training: list[_Row]) -> None:
    """A Trainer that counts tokens also puts the time so far in each row."""
    step, seconds = 0.0, 0.0
    for reading, row in zip(readings, training, strict=True):
        so_far = row.get("train_runtime", math.nan)
        if so_far > seconds and row["step"] > step:
            reading.batch_seconds = (so_far - seconds) / (row["step"] - step)
        step, seconds = row["step"], so_far
