"""A run's headline figures."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit.record.events import Columns
from labkit.record.record import Record, by_rank

_WARM_UP = 10  # steps, or a quarter of a shorter run


def _steady(steps: Columns) -> Iterator[tuple[Any, float]]:
    """Each worker's rows after warm-up and while all were still training, and when its warm-up ended."""
    ranks = by_rank(steps["rank"]) if len(steps["rank"]) else []
    first_finish = min((steps["end"][rows[-1]] for rows in ranks), default=0)
    for rows in ranks:
        rows = rows[: max(np.searchsorted(steps["start"][rows], first_finish), min(2, len(rows)))]
        skipped = min(_WARM_UP, math.ceil((len(rows) - 1) / 4))
        yield rows[skipped:], steps["end"][rows[skipped - 1]] if skipped else steps["start"][rows[0]]


def steady_rows(record: Record) -> list[Any]:
    """The rows of `steps` that `throughput` counts, a worker at a time."""
    return [rows for rows, _ in _steady(record.columns("steps"))]


def throughput(record: Record) -> float:
    """Samples a second over all workers, after warm-up, for as long as all of them were still training."""
    steps = record.columns("steps")
    rates = [
        steps["samples"][rows].sum() / (steps["end"][rows[-1]] - since) for rows, since in _steady(steps)
    ]
    return float(sum(rates)) if rates else math.nan


def accuracy(record: Record) -> float:
    scores = record.columns("epochs")["accuracy"]
    return float(scores[-1]) if len(scores) else math.nan


def progress(record: Record) -> float:
    """From 0 to 1, by whichever of the run's limits is nearest."""
    if record.info.status == "finished":
        return 1.0
    steps, settings = record.columns("steps"), record.info.settings
    if not len(steps["step"]):
        return 0.0
    shares, resumed = [0.0], record.info.resumed
    if settings.get("steps"):
        shares.append((len(steps["step"]) / settings["workers"] + resumed.get("step", 0)) / settings["steps"])
    if settings.get("epochs"):
        shares.append(
            (steps["samples"].sum() + resumed.get("seen", 0)) / record.info.data["train"] / settings["epochs"]
        )
    if settings.get("max_seconds"):
        shares.append(steps["end"][-1] / settings["max_seconds"])
    return min(float(max(shares)), 1.0)


def headline(record: Record) -> str:
    """One line: where the run stands, and how well and how fast it goes."""
    info = record.info
    parts = [info.status + (f": {info.note}" if info.note else "")]
    if math.isfinite(speed := throughput(record)):
        parts.append(
            f"{speed:{',.0f' if speed >= 100 else '.3g'}} samples/s ({info.clock}, {_transport(record)})"
        )
    if record.horizon == math.inf and (together := _together(record)) < 0.8:
        parts[-1] += f" in the {together:.0%} of the run before the first worker finished its share"
    if math.isfinite(score := accuracy(record)):
        parts.append(f"accuracy {score:.1%}")
    return ", ".join(parts)


def _together(record: Record) -> float:
    """The part of a run in which all workers were training. In an async one, the quick can finish early."""
    steps = record.columns("steps")
    ends = [steps["end"][rows[-1]] - steps["start"].min() for rows in by_rank(steps["rank"]) if len(rows)]
    return min(ends) / max(ends) if ends else 1.0


def _transport(record: Record) -> str:
    info = record.info
    if info.source:
        return f"from the {info.source}"
    if info.clock == "virtual" and not info.cluster:
        return "on hardware that is not given"
    if info.clock == "virtual":
        return f"{info.cluster['gpu']} on {info.cluster['bandwidth'] or info.cluster['network']}"
    if not (gpus := info.cluster.get("gpus")):
        return f"over {info.transport}"
    sharing = f", {info.cluster['sharing']}," if "sharing" in info.cluster else ""
    return f"on {gpus[0][1]}{sharing} over {info.transport}"


def duration(seconds: float) -> str:
    """
    >>> duration(0.0314), duration(2.5), duration(0.00004), duration(1e-17)
    ('31 ms', '2.5 s', '0.04 ms', '0 ms')
    """
    seconds = round(seconds, 7)
    return (
        f"{seconds:.3g} s"
        if seconds >= 0.9995
        else f"{seconds * 1e3:{'.0f' if seconds >= 0.01 else '.2g'}} ms"
    )
