"""An MLP that is split over workers, and what its allreduces cost: lesson 11."""

from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from labkit.comm.comm import Comm
from labkit.course.on_ranks import Call, Watched, in_words, on_ranks, ring_times
from labkit.course.trial import Answer, Trial, expect_result, shown

_Part = tuple[np.ndarray, np.ndarray]  # of `up`, and of `down`


def split_mlp(rng: Generator, my_part: Answer, forward: Answer) -> None:
    """A rank is handed only its own part, so it cannot work the whole out alone."""
    for ranks in 2, int(rng.integers(3, 6)):
        tokens, hidden, units = 2, ranks, ranks * int(rng.integers(3, 6))
        x = rng.normal(size=(tokens, hidden))
        up, down = rng.normal(size=(hidden, units)), rng.normal(size=(units, hidden))
        while (x @ up).max() <= 0:  # the ReLU would leave nothing to compare
            x = rng.normal(size=x.shape)
        trial = Trial(f"{ranks} ranks, with x of shape {x.shape}, up {up.shape} and down {down.shape}")
        parts = [_own_part(trial, my_part, up, down, rank, ranks) for rank in range(ranks)]

        whole = np.maximum(x @ up, 0) @ down
        for result, calls in on_ranks(trial, partial(_forward, forward, x, parts), ranks):
            hint = (
                "Each rank must return the whole result. A rank needs whole units to apply the ReLU, and the "
                "rows of down that belong to those same units. Its product is then one term of a sum."
            )
            trial.expect_close(result, whole, hint)
            expected = [Call("allreduce", whole.size, None)]
            if calls != expected:
                hint = "The result is right. But with the right cut, nothing needs to travel before the end."
                trial.fail(f"just one {in_words(expected)}", in_words(calls), hint)


def _own_part(
    trial: Trial, my_part: Answer, up: np.ndarray, down: np.ndarray, rank: int, ranks: int
) -> _Part:
    got = trial.call(my_part, up.copy(), down.copy(), rank, ranks)
    is_pair = isinstance(got, tuple | list) and len(got) == 2
    if not (is_pair and all(isinstance(each, np.ndarray) for each in got)):
        trial.fail("a pair of arrays from my_part", shown(got), "Return this rank's part of up, and of down.")
    my_up, my_down = got
    if (my_up.size, my_down.size) != (up.size // ranks, down.size // ranks):
        expected = f"rank {rank} to hold {up.size // ranks} values of each matrix"
        hint = "Every rank holds an equal part of both matrices. np.split cuts an array along an axis."
        trial.fail(expected, f"shapes {my_up.shape} and {my_down.shape}", hint)
    return my_up.copy(), my_down.copy()


def _forward(forward: Answer, x: np.ndarray, parts: list[_Part], comm: Comm) -> tuple[Any, list[Call]]:
    watched = Watched(comm)
    return forward(watched, x.copy(), *parts[comm.rank]), watched.calls


def tensor_seconds(rng: Generator, answer: Answer) -> None:
    """The judge is labkit's ring, on an ideal link."""
    for n in 2, int(rng.integers(3, 9)):
        layers, tokens = int(rng.integers(5, 80)), 1024 * int(rng.integers(2, 9))
        hidden, rate = 1024 * int(rng.integers(2, 9)), int(rng.integers(1, 9)) * 100_000_000
        nbytes = 2 * tokens * hidden
        (one,) = ring_times([nbytes], n, rate, latency="1 us")
        hint = f"One allreduce of {nbytes:,} bytes takes {one:.4g} s. How many do forward and backward make?"
        arguments = {"layers": layers, "tokens": tokens, "hidden": hidden, "n": n, "rate": rate}
        expect_result(answer, 4 * layers * one, hint, 0.02, **arguments)
