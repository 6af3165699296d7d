"""The verdict on a log, which has speeds and no phases."""

import math

import pandas as pd

from labkit.analysis.finding import Finding, about
from labkit.analysis.steady import SteadyState, largest
from labkit.analysis.summary import duration, throughput

_SLOW_SPEED = 0.8  # a worker is a straggler below this share of the others' speed


def from_speeds(steady: SteadyState) -> Finding:
    info = steady.record.info
    if info.lacks("times"):
        return Finding(None, math.nan, "The log gives losses and no times, so there is no speed to judge.")
    totals = steady.steps.groupby("rank")[["samples", "length"]].sum()
    speeds = totals["samples"] / totals["length"]
    if info.lacks("samples"):  # so they count batches
        how_fast = f"A step takes {duration(1 / speeds.mean())}."
    elif info.data.get("whole_job"):
        how_fast = f"The job does {throughput(steady.record):.4g} samples/s."
    elif info.data.get("ranks_known", True) and (found := _straggler(speeds)):
        return found
    else:
        how_fast = f"A worker does {speeds.mean():.4g} samples/s."
    return Finding(None, math.nan, f"{how_fast} With no times for phases, there is no telling why.")


def _straggler(speeds: pd.Series) -> Finding | None:
    """A slow worker shows in the speeds only if the others do not wait for it."""
    slowest = largest(-speeds)
    usual = speeds.drop(slowest).median()
    if len(speeds) < 2 or speeds[slowest] >= _SLOW_SPEED * usual:
        return None
    speedup = 1 + (usual - speeds[slowest]) / speeds.sum()
    sentence = (
        f"Rank {slowest} does {speeds[slowest]:.4g} samples/s against {usual:.4g} elsewhere; "
        f"fixing that gives {about(speedup)}."
    )
    return Finding("straggler", speedup, sentence, rank=slowest)
