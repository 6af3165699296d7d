"""The log of torchtitan. Its speed, `tps` and once `wps`, is in tokens a second for each GPU.

[rank0]:[titan] 2025-01-01 12:00:00,000 - root - INFO - step: 10  loss: 7.5  memory: 9GiB(11%)  tps: 6,100
"""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from labkit.importers.lines import COUNT, NUMBER, is_plausible, time_in
from labkit.importers.logs.log import Log, Reading, Score

SOURCE = "torchtitan log"
SIGN = re.compile(r"step:\s*\d+\s.{0,20}loss:.{0,200}\b[tw]ps:")
EXPECTED = "'step: n  loss: x  tps: y' with tps above 0"
CUT = re.compile(r"step:(?!.*mfu: \S+[%A])")  # a whole line ends with a percentage or N/A

_STEP = re.compile(rf"(?P<validation>validate )?step:\s*(?P<step>{COUNT})\s+loss:\s*(?P<loss>{NUMBER})")
_TOKENS_A_SECOND = re.compile(r"\b[tw]ps:\s*(\d{1,3}(?:,\d{3})+|\d+(?:\.\d+)?)(?!\S)")
_METRIC = re.compile(rf"\b(grad_norm|tflops|mfu|lr):\s*({NUMBER})")
_BATCH = re.compile(rf"global batch size ({COUNT}),.* sequence length ({COUNT})")
_BATCH_IN_TOKENS = re.compile(rf"({COUNT}) tokens per train step,.* context length ({COUNT})")
_MESH = re.compile(r"Building \d+-D device mesh with .*\[([\d, ]*)\]")
_NAMED_MESH = re.compile(r"Building device mesh with parallelism:(.*)")
_DEGREE = re.compile(rf"\b(?:pp|dp_replicate|dp_shard|cp|tp)=({COUNT})")  # experts reuse these GPUs


@dataclass
class _Job:
    """What the lines before the first step say."""

    gpus: int | None = None
    global_batch_size: float | None = None
    sequence_length: int | None = None

    def note(self, line: str) -> None:
        if found := _BATCH.search(line):
            self.global_batch_size, self.sequence_length = int(found[1]), int(found[2])
        elif (found := _BATCH_IN_TOKENS.search(line)) and (length := int(found[2])):
            self.global_batch_size, self.sequence_length = int(found[1]) / length, length
        elif found := _MESH.search(line):
            self.gpus = math.prod(map(int, re.findall(COUNT, found[1])))
        elif found := _NAMED_MESH.search(line):
            self.gpus = math.prod(map(int, _DEGREE.findall(found[1])))

    def speed(self, tokens_a_second: float) -> float | None:
        """Sequences a second, over all GPUs."""
        if not (self.gpus and self.sequence_length):
            return None
        return tokens_a_second * self.gpus / self.sequence_length


def read(log: Log, lines: list[str]) -> None:
    log.of_whole_job = True
    log.has_epochs = False
    job = _Job()
    for number, line in enumerate(lines, start=1):
        step = _STEP.search(line)
        if step and step["validation"]:
            log.scores.append(Score("validation", _loss(step), batch=int(step["step"]), time=time_in(line)))
        elif step and (reading := _reading(line, step, job)):
            log.readings.append(reading)
        elif SIGN.search(line):
            log.garbled.append(number)
        else:
            job.note(line)
    log.workers = job.gpus
    if not all(reading.speed for reading in log.readings):
        _time_by_stamps(log.readings)


def _reading(line: str, step: re.Match[str], job: _Job) -> Reading | None:
    found = _TOKENS_A_SECOND.search(line)
    tokens_a_second = float(found[1].replace(",", "")) if found else math.nan
    if not is_plausible(tokens_a_second):
        return None
    metrics = {name: float(value) for name, value in _METRIC.findall(line)}
    return Reading(
        batch=int(step["step"]),
        speed=job.speed(tokens_a_second),
        batch_size=job.global_batch_size,
        time=time_in(line),
        metrics=_loss(step) | {"tokens_per_second_per_gpu": tokens_a_second} | metrics,
    )


def _loss(step: re.Match[str]) -> dict[str, float]:
    """Only a pipeline's last stage knows the loss. The others print a negative number."""
    loss = float(step["loss"])
    return {} if loss < 0 else {"loss": loss}


def _time_by_stamps(readings: list[Reading]) -> None:
    """Without the first lines, the time stamps give a GPU's tokens a step, and `tps` then gives times."""
    tokens = []
    for before, reading in pairwise(readings):
        if before.time and reading.time and reading.batch > before.batch and reading.time > before.time:
            seconds = (reading.time - before.time).total_seconds() / (reading.batch - before.batch)
            tokens.append(seconds * reading.metrics["tokens_per_second_per_gpu"])
    if tokens:
        tokens_a_step = median(tokens)  # a restart lies between few of the lines
        for reading in readings:
            reading.batch_seconds = tokens_a_step / reading.metrics["tokens_per_second_per_gpu"]
