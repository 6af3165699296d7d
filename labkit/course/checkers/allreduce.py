"""The ring, its time, and the buckets that it carries: lessons 5 and 6."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from labkit.comm.allreduce import ring_allreduce
from labkit.comm.comm import Comm
from labkit.course.on_ranks import Call, Watched, on_ranks, ring_times
from labkit.course.trial import Answer, Trial, expect_result
from labkit.tools.check import check

_LEEWAY = 1.1  # of the time of labkit's own ring


def ring(rng: Generator, answer: Answer) -> None:
    result = check(answer)
    if not result.passed:
        hint = (
            "Play that case on paper. Does each rank send before it waits to receive? "
            "Which chunk does it send at each hop, and is that added or copied?"
        )
        Trial("sums on 1 to 9 ranks").fail(
            "the sum of all ranks' arrays in x, on each rank", result.text, hint
        )

    # It is an allreduce. Is it a ring?
    for ranks in int(rng.integers(4, 6)), int(rng.integers(6, 9)):
        chunk = int(rng.integers(50_000, 100_000))
        trial = Trial(f"{ranks} ranks, each with {ranks} chunks of {chunk} values")
        theirs = on_ranks(trial, partial(_sum_once, answer, ranks * chunk), ranks)
        for rank, (calls, _) in enumerate(theirs):
            _expect_a_rings_messages(trial, calls, rank, ranks, chunk)

        ours = on_ranks(trial, partial(_sum_once, ring_allreduce, ranks * chunk), ranks)
        seconds, goal = (max(seconds for _, seconds in results) for results in (theirs, ours))
        if seconds > _LEEWAY * goal:
            hint = "At every hop all ranks send at once, each a different chunk. Send before you receive."
            trial.fail(f"about {goal * 1e3:.2f} ms", f"{seconds * 1e3:.2f} ms", hint)
    print(result)


def _sum_once(allreduce: Any, length: int, comm: Comm) -> tuple[list[Call], float]:
    watched = Watched(comm)
    start = comm.time()
    allreduce(watched, np.ones(length, "float32"))
    return watched.calls, comm.time() - start


def _expect_a_rings_messages(trial: Trial, calls: list[Call], rank: int, ranks: int, chunk: int) -> None:
    right = (rank + 1) % ranks
    receivers = sorted({int(call.to) for call in calls if call.to is not None})
    if receivers != [right]:
        hint = "The sums are right, but in a ring a chunk reaches a far rank only by being passed on."
        trial.fail(f"rank {rank} to send only to rank {right}", f"messages to ranks {receivers}", hint)

    hops = 2 * (ranks - 1)
    if [call.values for call in calls] != [chunk] * hops:
        got = f"{len(calls)} messages, with {sum(call.values for call in calls) / chunk:g} chunks in all"
        hint = "The sums are right, but a ring sends one chunk a hop: N - 1 hops to add, and N - 1 to share."
        trial.fail(f"rank {rank} to send {hops} messages of one chunk each", got, hint)


def ring_seconds(rng: Generator, answer: Answer) -> None:
    """The judge is labkit's ring on an ideal link. With few bytes latency rules, and with many the rate."""
    for n in int(rng.integers(2, 5)), int(rng.integers(5, 9)):
        latency, rate = int(rng.integers(1, 9)) / 1000, int(rng.integers(1, 9)) * 100_000_000
        hints = {
            4 * n: "So few bytes take no time. Count the hops, each of which pays the latency.",
            n * rate // 100: "Each hop pays for both the latency and the bytes of one chunk.",
            n * rate // 2: "A hop carries one chunk, and not the whole array.",
        }
        measured = ring_times(list(hints), n, rate, latency=f"{latency} s")
        for (nbytes, hint), seconds in zip(hints.items(), measured, strict=True):
            expect_result(answer, seconds, hint, 0.02, n=n, nbytes=nbytes, latency=latency, rate=rate)


def best_bucket(rng: Generator, answer: Answer) -> None:
    for _ in range(5):
        megabytes = int(rng.integers(50, 2000))
        backward = round(rng.uniform(0.1, 3), 2)
        alpha = round(10 ** rng.uniform(-4, -2), 5)
        buckets = np.geomspace(0.01, megabytes, 20_000)
        step = buckets / megabytes * backward + megabytes / buckets * alpha
        best = float(buckets[step.argmin()])
        each = math.sqrt(backward * alpha)
        hint = f"Set the derivative of T to zero. There its first two terms are equal, here at {each:.3g} s."
        expect_result(answer, best, hint, 0.01, megabytes=megabytes, backward_seconds=backward, alpha=alpha)
