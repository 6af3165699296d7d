"""The log of MXNet's Speedometer, as every version of it, Gluon's examples, GluonCV and labkit write it.

INFO:root:Epoch[0] Batch [100]  Speed: 650.00 samples/sec  accuracy=0.250000
INFO:root:Epoch[0] Validation-accuracy=0.500000
"""

import re

from labkit.importers.lines import COUNT, NUMBER, assignments, is_plausible, rank_in, time_in
from labkit.importers.logs import gluon
from labkit.importers.logs.log import Log, Reading, Score

SOURCE = "Speedometer log"
SIGN = re.compile(r"(?:Epoch|Iter)\[\d|\[Epoch\s+\d|Epoch \d+,? validation pixAcc", re.IGNORECASE)
EXPECTED = "'Epoch[e] Batch [n] Speed: x samples/sec' with a speed above 0"
CUT = re.compile(r"(?<!cost)=-?\d*\.?\d{0,5}\Z")  # metrics are printed with six decimals

_PLACE = rf"(?:Epoch|Iter)\[(?P<epoch>{COUNT})\]\s+Batch\s*\[(?:(?P<first>{COUNT})-)?(?P<batch>{COUNT})\]"
_DETECTORS_PLACE = rf"\[Epoch\s+(?P<epoch>{COUNT})\]\s*\[Batch\s+(?P<batch>{COUNT})(?:/\d+)?\]"
_REST = (
    rf"(?:/\[\d+\])?[\s,]+(?:LR:\s*(?P<lr>{NUMBER})[\s,]+)?"
    rf"Speed:\s*(?P<speed>{NUMBER})\s*samples/sec(?P<metrics>(?:[\s,]+[\w-]+={NUMBER})*)"
)
_SPEED = re.compile(_PLACE + _REST, re.IGNORECASE)
_DETECTORS_SPEED = re.compile(_DETECTORS_PLACE + _REST, re.IGNORECASE)
_SCORE = re.compile(rf"Epoch\[({COUNT})\]\s+(Train|Validation)-([\w-]+={NUMBER})", re.IGNORECASE)
_TIME_COST = re.compile(rf"Epoch\[({COUNT})\]\s+Time cost=({NUMBER})", re.IGNORECASE)


def read(log: Log, lines: list[str]) -> None:
    for number, line in enumerate(lines, start=1):
        lower = line.lower()
        if "speed:" in lower and "batch" in lower:
            readings = _readings(_SPEED, line) or _detectors_readings(line)
            log.readings += readings
            if len(readings) < lower.count("speed:"):
                log.garbled.append(number)
        elif "validation-" in lower and "epoch[" in lower and not _SCORE.search(line):
            log.garbled.append(number)
        if "epoch[" in lower:
            log.scores += _scores(line)
    log.readings = _merge_metrics(log.readings)
    gluon.read_epochs(log, lines)


def _readings(pattern: re.Pattern[str], line: str) -> list[Reading]:
    """Workers that write at once can share a line."""
    readings = []
    position = 0
    for found in pattern.finditer(line):
        prefix = line[position : found.start()]
        position = found.end()
        first = found.groupdict().get("first")
        reading = Reading(
            batch=int(found["batch"]),
            epoch=int(found["epoch"]),
            first=int(first) if first else None,
            speed=float(found["speed"]),
            rank=rank_in(prefix),
            time=time_in(prefix),
            metrics=assignments(found["metrics"]),
        )
        if found["lr"]:
            reading.metrics["lr"] = float(found["lr"])
        if is_plausible(float(found["speed"])):
            readings.append(reading)
    return readings


def _detectors_readings(line: str) -> list[Reading]:
    readings = _readings(_DETECTORS_SPEED, line)
    for reading in readings:
        reading.metrics = gluon.with_total_loss(reading.metrics)
    return readings


def _scores(line: str) -> list[Score]:
    found = [(epoch, stage.lower(), assignments(metric)) for epoch, stage, metric in _SCORE.findall(line)]
    found += [(epoch, "train", {"seconds": float(cost)}) for epoch, cost in _TIME_COST.findall(line)]
    rank = rank_in(line) if len(found) == 1 else None
    return [
        Score(stage, metrics, int(epoch), rank=rank, time=time_in(line)) for epoch, stage, metrics in found
    ]


def _merge_metrics(readings: list[Reading]) -> list[Reading]:
    """Before MXNet 0.10, a worker printed its speed again for each metric, which it named `Train-name`."""
    merged: list[Reading] = []
    alike: dict[tuple[object, ...], list[Reading]] = {}
    for reading in readings:
        old = any(name.startswith("train-") for name in reading.metrics)
        reading.metrics = {name.removeprefix("train-"): value for name, value in reading.metrics.items()}
        if old:
            earlier = alike.setdefault((reading.rank, reading.place, reading.speed), [])
            if same := next((r for r in earlier if r.metrics.keys().isdisjoint(reading.metrics)), None):
                same.metrics |= reading.metrics
                continue
            earlier.append(reading)
        merged.append(reading)
    return merged
