"""What each stage of ZeRO holds, and a step on shards: lesson 10."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from labkit.comm.comm import Comm
from labkit.course.on_ranks import CLUSTER, Call, Watched, in_words, on_ranks, simulated
from labkit.course.trial import Answer, Trial, expect_result, is_close, shown
from labkit.runs.profile import Profile

_STORES = ("allreduce", "zero", "zero2", "fsdp")  # by ZeRO's stage
_STATE = ["weights", "gradients", "optimizer"]
_RATE, _MOMENTUM = 0.1, 0.9  # as the exercise asks
_STEPS = 3


def state_bytes(rng: Generator, answer: Answer) -> None:
    """The judge is what the workers of a run really hold."""
    for workers in int(rng.integers(3, 5)), int(rng.integers(5, 9)):
        model = Profile(megabytes=int(rng.integers(10, 100)), samples_per_second=100)
        for stage, kvstore in enumerate(_STORES):
            run = simulated(CLUSTER, model=model, kvstore=kvstore, workers=workers, optimizer="adam", steps=1)
            held = run.memory.query("rank == 0").groupby("kind")["bytes"].max()[_STATE]
            listed = ", ".join(f"{kind} {size / model.parameters:.3g}" for kind, size in held.items())
            hint = f"A worker of such a run holds these bytes for each parameter of the model: {listed}."
            expected = int(held.sum())
            expect_result(
                answer, expected, hint, 0.005, parameters=model.parameters, workers=workers, stage=stage
            )


class _AfterStep(NamedTuple):
    weights: np.ndarray  # of this rank's shard
    calls: list[Call]


def sharded_step(rng: Generator, answer: Answer) -> None:
    """Each rank's loss is |Aw - b|²/2 with an A of its own, so every gradient needs all the weights."""
    for ranks in 2, int(rng.integers(3, 6)), 1:
        shard = int(rng.integers(2, 4))
        size = ranks * shard
        weights = rng.normal(size=size)
        inputs = rng.normal(size=(ranks, size, size)) / size**0.5
        targets = rng.normal(size=(ranks, size))
        trial = Trial(f"{_STEPS} steps with comm.size = {ranks}, and {shard} weights in each shard")
        by_rank = on_ranks(trial, partial(_take_steps, answer, weights, inputs, targets), ranks)

        velocity = np.zeros(size)
        for step in range(_STEPS):  # one worker, with all the data
            gradients = [_gradient(inputs[rank], targets[rank], weights) for rank in range(ranks)]
            velocity = _MOMENTUM * velocity + np.mean(gradients, axis=0)
            weights = weights - _RATE * velocity
            for rank, expected in enumerate(np.split(weights, ranks)):
                _expect_weights(trial, by_rank[rank][step].weights, expected, rank, step)
        if ranks > 1:
            for steps in by_rank:
                _expect_little_traffic(trial, steps[-1].calls, shard, size)


def _take_steps(
    answer: Answer, weights: np.ndarray, inputs: np.ndarray, targets: np.ndarray, comm: Comm
) -> list[_AfterStep]:
    my_weights = np.split(weights, comm.size)[comm.rank].copy()
    my_velocity = np.zeros_like(my_weights)
    gradient_of = partial(_gradient, inputs[comm.rank], targets[comm.rank])
    steps = []
    for _ in range(_STEPS):
        watched = Watched(comm)
        answer(watched, my_weights, my_velocity, gradient_of)
        steps.append(_AfterStep(my_weights.copy(), watched.calls))
    return steps


def _gradient(inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if np.shape(weights) != targets.shape:
        shape = np.shape(weights)
        raise ValueError(f"gradient_of takes all {targets.size} weights in one flat array, not shape {shape}")
    return inputs.T @ (inputs @ weights - targets)


def _expect_weights(trial: Trial, got: np.ndarray, expected: np.ndarray, rank: int, step: int) -> None:
    if is_close(got, expected):
        return
    hint = "Use the mean of all ranks' gradients, not their sum, and change my_weights in place, with -=."
    if step > 0:
        hint = "The first step was right, so look at my_velocity. It must be changed in place to last."
    trial.fail(
        f"after step {step + 1}, one worker's weights: {shown(expected)} on rank {rank}", shown(got), hint
    )


def _expect_little_traffic(trial: Trial, calls: list[Call], shard: int, size: int) -> None:
    expected = [Call("allgather", shard, None), Call("reduce_scatter", size, None)]
    if calls != expected:
        hint = "The weights are right. But a rank needs the sum of only its own shard of the gradient."
        trial.fail(f"in each step: {in_words(expected)}", in_words(calls), hint)
