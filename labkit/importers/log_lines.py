"""The lines of a Speedometer log, as every version of MXNet, Gluon's example and labkit write them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from labkit.errors import DataError
from labkit.importers.files import NothingToRead, TextFile
from labkit.importers.imported import listed

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)"
_METRIC = re.compile(rf"([\w-]+)=({_NUMBER})(?!,\d)", re.IGNORECASE)
_METRICS = rf"(?P<metrics>(?:[\s,]+[\w-]+={_NUMBER}(?![\d.]|,\d))*)"
_SPEED = re.compile(
    r"(?:Epoch|Iter)\[(?P<epoch>\d{1,9})\]\s+Batch\s*\[(?:(?P<first>\d{1,9})-)?(?P<batch>\d{1,9})\]\s+"
    rf"Speed:\s*(?P<speed>{_NUMBER})\s*samples/sec{_METRICS}",
    re.IGNORECASE,
)
_SCORE = re.compile(
    rf"Epoch\[(\d{{1,9}})\]\s+(Train|Validation)-([\w-]+={_NUMBER}(?![\d.]|,\d))", re.IGNORECASE
)
_GLUON_SCORE = re.compile(rf"\[Epoch\s+(\d{{1,9}})\]\s+(train|validation)(?:ing)?:{_METRICS}", re.IGNORECASE)
_RANK = re.compile(r"Node\[(\d{1,5})\]|\[\d+,(\d{1,5})\]<std", re.IGNORECASE)  # the second is mpirun's tag
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?")
_CUT_VALUE = re.compile(r"(?<!cost)=-?\d*\.?\d{0,5}\Z")  # metrics are printed with six decimals
_SLOWEST, _FASTEST = 1e-9, 1e12  # samples/s; a speed outside these is a misprint
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Reading:
    """What one worker reported at one batch."""

    rank: int | None
    epoch: int
    first: int | None  # where its range of batches starts, if the line gives one
    batch: int
    speed: float
    time: datetime | None
    metrics: dict[str, float]


class Score(NamedTuple):
    """What one worker reported at the end of an epoch."""

    epoch: int
    stage: str  # "train" or "validation"
    metrics: dict[str, float]


@dataclass
class Log:
    path: Path
    readings: list[Reading] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)


def read_log(file: TextFile) -> Log:
    log = Log(file.path)
    lines = re.split(r"\r*\n|\r", _COLOUR.sub("", file.utf8.decode()))
    if file.cut_off or _CUT_VALUE.search(lines[-1][-20:]):
        log.limits.append(f"{file.path.name} is cut off at line {len(lines)}; the lines before it were read.")
        lines.pop()
    garbled = []
    for number, line in enumerate(lines, start=1):
        lower = line.lower()
        if "speed:" in lower:
            readings = _readings(line)
            log.readings += readings
            if len(readings) < lower.count("speed:") and "batch" in lower:
                garbled.append(number)
        elif "validation-" in lower and "epoch[" in lower and not _SCORE.search(line):
            garbled.append(number)
        if "epoch" in lower:
            for epoch, stage, metrics in _SCORE.findall(line) + _GLUON_SCORE.findall(line):
                log.scores.append(Score(int(epoch), stage.lower(), _metrics(metrics)))
    if garbled and not log.readings:
        raise DataError(
            f"{file.path}, line {garbled[0]}: expected 'Epoch[e] Batch [n] Speed: x samples/sec' with a "
            f"speed above 0, but found {lines[garbled[0] - 1].strip()[:120]!r}."
        )
    if not log.readings:
        other = "is not a PyTorch trace, an MXNet profile or a log with 'Speed: x samples/sec' lines"
        raise NothingToRead(file.path, other if file.utf8.strip() else "is empty")
    if garbled:
        where = f"line {garbled[0]}" if len(garbled) == 1 else f"lines {listed(garbled)}"
        log.limits.append(f"{file.path.name} has no usable figure on {where}.")
    log.readings = _merge_metrics(log.readings)
    return log


def _readings(line: str) -> list[Reading]:
    """Workers that write at once can share a line."""
    readings = []
    position = 0
    for found in _SPEED.finditer(line):
        prefix = line[position : found.start()]
        position = found.end()
        speed = float(found["speed"])
        if _SLOWEST < speed < _FASTEST:
            reading = Reading(
                rank=_rank(prefix),
                epoch=int(found["epoch"]),
                first=int(found["first"]) if found["first"] else None,
                batch=int(found["batch"]),
                speed=speed,
                time=_time(prefix),
                metrics=_metrics(found["metrics"]),
            )
            readings.append(reading)
    return readings


def _rank(prefix: str) -> int | None:
    tag = _RANK.search(prefix)
    return int(tag[1] or tag[2]) if tag else None


def _metrics(text: str) -> dict[str, float]:
    return {name.lower(): float(value) for name, value in _METRIC.findall(text)}


def _time(prefix: str) -> datetime | None:
    with suppress(ValueError):
        if stamp := _TIME.search(prefix):
            return datetime.fromisoformat(stamp[0])
    return None


def _merge_metrics(readings: list[Reading]) -> list[Reading]:
    """Before MXNet 0.10, a worker printed its speed again for each metric, which it named `Train-name`."""
    merged: list[Reading] = []
    alike: dict[tuple[int | None, int, int, float], list[Reading]] = {}
    for reading in readings:
        old = any(name.startswith("train-") for name in reading.metrics)
        reading.metrics = {name.removeprefix("train-"): value for name, value in reading.metrics.items()}
        if old:
            earlier = alike.setdefault((reading.rank, reading.epoch, reading.batch, reading.speed), [])
            if same := next((r for r in earlier if r.metrics.keys().isdisjoint(reading.metrics)), None):
                same.metrics |= reading.metrics
                continue
            earlier.append(reading)
        merged.append(reading)
    return merged
