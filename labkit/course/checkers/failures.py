"""How often to save, and whom to wait for: lesson 13."""

import numpy as np
from numpy.random import Generator

from labkit.course.trial import Answer, expect_result


def best_interval(rng: Generator, answer: Answer) -> None:
    for _ in range(5):
        stall, mtbf = int(rng.integers(5, 120)), 600 * int(rng.integers(10, 300))
        intervals = np.geomspace(1, mtbf, 20_000)
        wasted = stall / intervals + intervals / 2 / mtbf
        hint = "Set the derivative of W to zero. Remember that a failure loses half an interval, on average."
        best = float(intervals[wasted.argmin()])
        expect_result(answer, best, hint, 0.01, checkpoint_seconds=stall, mtbf=mtbf)


def round_seconds(rng: Generator, answer: Answer) -> None:
    for workers, backups in (3, 0), (4, 1), (5, 1), (6, 2), (9, 3), (12, int(rng.integers(4, 11))):
        arrivals = (rng.choice(range(100, 300), workers, replace=False) / 100).tolist()
        needed = workers - backups
        enough = [time for time in arrivals if sum(other <= time for other in arrivals) >= needed]
        hint = f"The server goes on once it has {needed} pushes, whichever workers they are from."
        expect_result(answer, min(enough), hint, arrivals=arrivals, backups=backups)
