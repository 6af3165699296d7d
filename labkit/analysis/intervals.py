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
        order = np.argsort(np.asarray(starts, float))
        starts = np.asarray(starts, float)[order]
        ends = np.asarray(ends, float)[order]

        # Cut off what overlaps: no span may start before all earlier ones have ended.
        ends = np.maximum.accumulate(ends)
        previous_ends = np.concatenate([[-np.inf], ends])[:-1]
        starts = np.maximum(starts, previous_ends)

        # The seconds covered so far rise along each span, and stay level between spans.
        lengths = ends - starts
        covered_at_ends = np.cumsum(lengths)
        covered_at_starts = covered_at_ends - lengths
        self._times = np.column_stack([starts, ends]).ravel()
        self._covered = np.column_stack([covered_at_starts, covered_at_ends]).ravel()
        self.total = float(covered_at_ends[-1]) if len(lengths) else 0.0

    @classmethod
    def of(cls, spans: pd.DataFrame) -> "Intervals":
        return cls(spans["start"], spans["end"])

    def within(self, starts: Any, ends: Any) -> np.ndarray:
        """How many of its seconds lie within each of these other spans."""
        if not self.total:
            return np.zeros(len(starts))
        return np.interp(ends, self._times, self._covered) - np.interp(starts, self._times, self._covered)
