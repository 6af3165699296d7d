"""How much of a run's time went into steps that it kept, and what took the rest."""

import math
from typing import NamedTuple

import numpy as np

from labkit.record.events import Columns
from labkit.record.record import Record
from labkit.record.regroups import group_numbers


class TimeSpent(NamedTuple):
    """Seconds, from the start of a run's first step to the end of its last."""

    total: float
    on_failures: float  # steps that were undone, detection and regrouping
    on_checkpoints: float
    on_resizing: float


class CheckpointCosts(NamedTuple):
    """The seconds of each checkpoint, on the rank that it cost most."""

    times: np.ndarray  # at which they were due
    waiting: np.ndarray
    copying: np.ndarray
    writing: np.ndarray


def goodput(record: Record) -> float:
    spent = time_spent(record)
    lost = spent.on_failures + spent.on_checkpoints + spent.on_resizing
    return max(1 - lost / spent.total, 0.0) if spent.total > 0 else math.nan


def time_spent(record: Record) -> TimeSpent:
    every_start = record.rows_from("steps", 0)["start"]
    if not len(every_start):
        return TimeSpent(0.0, 0.0, 0.0, 0.0)
    regroups = record.info.regroups
    began = min([float(every_start.min()), *(regroup.time for regroup in regroups)])
    starts, ends = _kept_times(record, began)

    gaps = np.maximum(starts[1:] - ends[:-1], 0)
    is_failure = np.array([bool(regroup.cause) for regroup in regroups], bool)
    costs = checkpoint_costs(record)
    groups = group_numbers(costs.times, regroups)
    between_kept_steps = (starts[groups] < costs.times) & (costs.times < ends[groups])
    return TimeSpent(
        total=float(ends[-1]) - began,
        on_failures=float(gaps[is_failure].sum()),
        on_checkpoints=float((costs.waiting + costs.copying)[between_kept_steps].sum()),
        on_resizing=float(gaps[~is_failure].sum()),
    )


def _kept_times(record: Record, began: float) -> tuple[np.ndarray, np.ndarray]:
    """When each group's kept steps start and end. For a group with none, both are when it took over."""
    regroups = record.info.regroups
    steps = record.columns("steps")
    groups = group_numbers(steps["start"], regroups)
    starts = np.full(len(regroups) + 1, math.inf)
    ends = np.full(len(regroups) + 1, -math.inf)
    np.minimum.at(starts, groups, steps["start"])
    np.maximum.at(ends, groups, steps["end"])

    took_over = np.array([began, *(regroup.noticed for regroup in regroups)])
    has_none = starts > ends
    return np.where(has_none, took_over, starts), np.where(has_none, took_over, ends)


def checkpoint_costs(record: Record) -> CheckpointCosts:
    rows = record.columns("checkpoints")
    keys = np.stack([group_numbers(rows["time"], record.info.regroups), rows["step"]], axis=1)
    distinct, which = np.unique(keys, axis=0, return_inverse=True)

    def most(values: np.ndarray) -> np.ndarray:
        result = np.zeros(len(distinct))
        np.maximum.at(result, which.reshape(-1), values)
        return result

    copying = np.where(_of_workers(record, rows), rows["copying"], 0)  # a server copies while it is idle
    return CheckpointCosts(most(rows["time"]), most(rows["waiting"]), most(copying), most(rows["writing"]))


def _of_workers(record: Record, rows: Columns) -> np.ndarray:
    return np.array([word == "worker" for word in record.words()], bool)[rows["role"]]
