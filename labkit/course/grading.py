"""Checking an exercise by its name."""

from collections.abc import Callable
from inspect import signature
from typing import Any

import numpy as np

from labkit.course.checkers import (
    allreduce,
    compression,
    failures,
    memory,
    pipelines,
    planning,
    scaling,
    servers,
    tensor,
    timelines,
)
from labkit.course.exercises import exercise
from labkit.errors import ConfigError, check_choice, counted
from labkit.runtime.virtual.process import spare_processes

# Students keep their notebooks, so a name that has been released must stay, with the same question.
CHECKERS: dict[str, Callable[..., None]] = {
    "seconds-in": timelines.seconds_in,
    "combine": scaling.combine,
    "efficiency": scaling.efficiency,
    "fit": servers.fit,
    "push-seconds": servers.push_seconds,
    "staleness": servers.staleness,
    "ring": allreduce.ring,
    "ring-seconds": allreduce.ring_seconds,
    "best-bucket": allreduce.best_bucket,
    "feedback": compression.feedback,
    "speedup": compression.speedup,
    "mysteries": timelines.mysteries,
    "find-straggler": timelines.find_straggler,
    "cheapest": scaling.cheapest,
    "state-bytes": memory.state_bytes,
    "sharded-step": memory.sharded_step,
    "split-mlp": tensor.split_mlp,
    "tensor-seconds": tensor.tensor_seconds,
    "1f1b": pipelines.one_forward_one_backward,
    "micro-batches": pipelines.fewest_micro_batches,
    "best-interval": failures.best_interval,
    "round-seconds": failures.round_seconds,
    "count-parameters": planning.count_parameters,
    "step-seconds": planning.step_seconds,
    "plan": planning.plan,
}


def grade(name: str, *answers: Any, seed: int | None = None) -> None:
    """Check the functions that you wrote for the course's exercise of this `name`.

    The inputs are drawn afresh each time, unless you give a `seed`. A right answer prints "Right.". A wrong
    one raises an `AssertionError` that says what was tried, what was expected and where to look. One that
    still raises `NotImplementedError` only gets a reminder, so the rest of the notebook can run.
    """
    check_choice("grade: name", name, CHECKERS)
    checker = CHECKERS[name]
    wanted = len(signature(checker).parameters) - 1  # the first is the source of random numbers
    if len(answers) != wanted or not all(map(callable, answers)):
        raise ConfigError(f"grade({name!r}, ...) takes {counted(wanted, 'function')}; got {answers!r:.80}.")
    with exercise(), spare_processes.kept():
        checker(np.random.default_rng(seed), *answers)
