"""Sets of times, for questions such as how much of this wait fell while that server was busy."""

from typing import Any

import numpy as np
import pandas as pd


class Intervals:
    """The union of some spans. Time that several of them share counts once.

    >>> busy = Intervals([0, 1, 5], [2, 3, 6])
    >>> busy.total, busy.within([2.5], [5.5]).tolist()
    (4.0, [1.0])
    """

    def __init__(self, starts: Any, ends: Any):
        order = np.argsort(starts := np.asarray(starts, float))
        ends = np.maximum.accumulate(np.asarray(ends, float)[order])
        starts = np.maximum(starts[order], np.concatenate([[-np.inf], ends])[:-1])  # cut off what overlaps
        so_far = np.cumsum(ends - starts)
        self._times = np.column_stack([starts, ends]).ravel()
        self._covered = np.column_stack([so_far - (ends - starts), so_far]).ravel()  # by each of those times
        self.total = float(so_far[-1]) if len(so_far) else 0.0

    @classmethod
    def of(cls, spans: pd.DataFrame) -> "Intervals":
        return cls(spans["start"], spans["end"])

    def within(self, starts: Any, ends: Any) -> np.ndarray:
        """The seconds of it that lie in each of these spans."""
        if not self.total:
            return np.zeros(len(starts))
        return np.interp(ends, self._times, self._covered) - np.interp(starts, self._times, self._covered)
