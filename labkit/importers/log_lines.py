"""The lines of a Speedometer log, as every version of MXNet, Gluon's example and labkit write them."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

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


@dataclass
class Log:
    path: Path
    readings: list[Reading] = field(default_factory=list)
    scores: list[tuple[int, str, dict[str, float]]] = field(default_factory=list)  # epoch, stage, metrics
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
            if _add_readings(log, line) < lower.count("speed:") and "batch" in lower:
                garbled.append(number)
        elif "validation-" in lower and "epoch[" in lower and not _SCORE.search(line):
            garbled.append(number)
        if "epoch" in lower:
            for epoch, stage, metrics in _SCORE.findall(line) + _GLUON_SCORE.findall(line):
                log.scores.append((int(epoch), stage.lower(), _metrics(metrics)))
    if garbled and not log.readings:
        raise DataError(
            f"{file.path}, line {garbled[0]}: expected 'Epoch[e] Batch [n] Speed: x samples/sec' with a "
            f"speed above 0, but found {lines[garbled[0] - 1].strip()[:120]!r}."
        )
    if not log.readings:
        other = "is not a PyTorch trace, an MXNet profile or a log with 'Speed: x samples/sec' lines"
        raise NothingToRead(file.path, other if file.utf8.strip() else "is empty")
    if garbled:
        where = f"line{'s' * (len(garbled) > 1)} {listed(garbled)}"
        log.limits.append(f"{file.path.name} has no usable figure on {where}.")
    log.readings = _merge_metrics(log.readings)
    return log


def _add_readings(log: Log, line: str) -> int:
    """Workers that write at once can share a line."""
    before, position = len(log.readings), 0
    for found in _SPEED.finditer(line):
        prefix, position = line[position : found.start()], found.end()
        if 1e-9 < (speed := float(found["speed"])) < 1e12:
            rank = int(tag[1] or tag[2]) if (tag := _RANK.search(prefix)) else None
            batches = int(found["first"]) if found["first"] else None, int(found["batch"])
            metrics = _metrics(found["metrics"])
            log.readings.append(Reading(rank, int(found["epoch"]), *batches, speed, _time(prefix), metrics))
    return len(log.readings) - before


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
