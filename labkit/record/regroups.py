"""The moments at which a run's ranks were started anew, after a failure or a change of size.

Each divides the record. Rows are never deleted from it, so a regroup says which of them no longer count.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

UNDONE_TABLES = ("steps", "epochs", "replicas")  # a row of these stops counting if its step is undone


@dataclass
class Regroup:
    """How one group of ranks ended, and where the next took over."""

    time: float  # when the group's work was cut off
    noticed: float  # when that was found out
    cause: str  # a sentence; empty for a change of size
    role: str  # of the rank that failed
    rank: int
    step: int  # at which that happened
    source: str  # of the state that the next group took: "memory", "checkpoint" or "start"
    next_steps: list[int]  # for each of this group's workers, its first step that does not count
    next_epoch: int  # the first whose row does not count
    rows: dict[str, int]  # how many each of `UNDONE_TABLES` had by then
    hosts: dict[str, list[str]]  # role -> the host of each of this group's ranks

    @property
    def went_on_at(self) -> int:
        """The step of the worker that failed; or if it was no worker, of the slowest."""
        return self.next_steps[self.rank] if self.role == "worker" else min(self.next_steps)


def undone_rows(table: str, columns: dict[str, Any], regroups: Sequence[Regroup]) -> Any:
    """The numbers of a table's rows whose work was thrown away. No group goes back past its own start."""
    undone = []
    first = 0
    for regroup in regroups:
        rows = slice(first, regroup.rows[table])
        if table == "epochs":
            is_undone = columns["epoch"][rows] >= regroup.next_epoch
        else:
            is_undone = columns["step"][rows] >= np.array(regroup.next_steps)[columns["rank"][rows]]
        undone.append(first + np.flatnonzero(is_undone))
        first = rows.stop
    if table == "epochs":  # async workers that are fewer than before all go back to the slowest one's epoch
        epochs = columns["epoch"]
        least_later = np.minimum.accumulate(epochs[::-1])[::-1][1:]
        undone.append(np.flatnonzero(least_later <= epochs[:-1]))
    return np.unique(np.concatenate(undone))


def group_numbers(times: Any, regroups: Sequence[Regroup]) -> Any:
    """Which group was at work at each of these times, counted from 0."""
    return np.searchsorted([regroup.noticed for regroup in regroups], times, side="right")
