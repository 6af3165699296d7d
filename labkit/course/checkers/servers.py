"""Parameter servers, in step and not: lessons 3 and 4."""

from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.course.on_ranks import on_ranks, simulated
from labkit.course.trial import Answer, Trial, expect_result, shown

_STEPS, _RATE = 50, 0.1  # as the exercise asks


def fit(rng: Generator, answer: Answer) -> None:
    """With one worker, 50 steps do not quite reach the target, so that shows the steps and their rate."""
    for workers in 3, 1, 2:
        targets = rng.uniform(1, 9, workers).round(2).tolist()
        trial = Trial(f"workers whose targets are {targets}, and one server")
        results = on_ranks(trial, partial(_fit_own_target, answer, targets), workers, servers=1)

        spans = results.run.spans
        updates = ((spans["role"] == "server") & (spans["phase"] == "update")).sum()
        if updates != _STEPS:
            hint = "Set the optimizer and init the key. Then, in each step, push a gradient and pull w."
            trial.fail(f"{_STEPS} updates on the server", f"{updates} updates", hint)

        w = 0.0
        for _ in range(_STEPS):
            w -= _RATE * sum(w - target for target in targets)
        for result in results:
            hint = (
                "Did you set the optimizer, with the right rate? Push w - target, and pull into w after "
                "every push, so that the next gradient is at the new w."
            )
            trial.expect_close(result, w, hint, tolerance=1e-5)


def _fit_own_target(answer: Answer, targets: list[float], comm: Comm) -> Any:
    return answer(comm, targets[comm.rank])


def push_seconds(rng: Generator, answer: Answer) -> None:
    for servers in 1, int(rng.integers(2, 5)), int(rng.integers(5, 9)):
        megabytes, rate = (int(each) for each in rng.integers(100, 2000, 2))
        workers = int(rng.choice([11, 13, 17, 19]))
        shard = megabytes / servers
        hint = f"A server gets {shard:.4g} MB from each worker, one after another, through its one link."
        expected = sum(shard / rate for _ in range(workers))
        expect_result(
            answer, expected, hint, megabytes=megabytes, workers=workers, servers=servers, rate=rate
        )


def staleness(rng: Generator, answer: Answer) -> None:
    """A real server is the judge. Short orders come first, as they are the easiest to follow."""
    for workers in 3, int(rng.integers(4, 7)):
        seed = int(rng.integers(1 << 30))
        run = simulated(
            VirtualCluster(jitter=0.8), kvstore="dist_async", workers=workers, steps=12, seed=seed
        )
        order, counted = run.updates["rank"].tolist(), run.updates["staleness"].tolist()
        for length in range(1, len(order) + 1):
            trial = Trial.of_call(answer, order=order[:length])
            got = trial.call(answer, order[:length])
            if not np.iterable(got):
                trial.fail(shown(counted[:length]), shown(got), "Return a list, with a number for each push.")
            hint = (
                f"The last push is rank {order[length - 1]}'s. Count the pushes between it and that rank's "
                "previous one, or the start if it has none."
            )
            trial.expect_close(list(got), counted[:length], hint)
