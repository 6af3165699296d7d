"""Grading a user's pipeline schedule: whether it deadlocks, its bubble, and how much it holds."""

import inspect
from itertools import product
from typing import Any, NamedTuple

from labkit.config.cluster import VirtualCluster
from labkit.errors import ConfigError, counted
from labkit.parallel.timetable import actions_of, check_for_deadlock, most_in_flight
from labkit.runs.launch import start
from labkit.runs.profile import Profile

_MOST_STAGES = 8
_STAGES, _MICRO_BATCHES = 4, 8  # of the case that is timed
_SAMPLES_A_SECOND = 1  # so slow that only the passes take time
_CLUSTER = VirtualCluster(network="infiniband", gpu="cpu")


class _Costs(NamedTuple):
    bubble: float
    in_flight: float  # on the fullest stage, in whole micro-batches


def is_schedule(function: Any) -> bool:
    """An allreduce takes two arguments, and yields nothing."""
    return inspect.isgeneratorfunction(function) or (
        not _takes(function, 2) and (_takes(function, 3) or _takes(function, 4))
    )


def check_schedule(schedule: Any, name: str) -> tuple[bool, str]:
    """Whether it passed, and a text."""
    chunks = 1 if _takes(schedule, 3) else 2
    cases = [
        (stages, micro_batches)
        for stages, micro_batches in product(range(1, _MOST_STAGES + 1), range(1, 2 * _MOST_STAGES + 1))
        if chunks == 1 or (stages > 1 and micro_batches % stages == 0)  # as "interleaved" needs
    ]
    for stages, micro_batches in cases:
        try:
            check_for_deadlock(
                [actions_of(schedule, stage, stages, micro_batches, chunks) for stage in range(stages)],
                chunks,
            )
        except ConfigError as error:
            size = f"{counted(stages, 'stage')} and accumulate={micro_batches}"
            return False, f"{name} fails with {size}.\n{error}"

    yours, usual = _costs(schedule, chunks), _costs("1f1b", 1)
    rows = [
        f"{name} has no deadlock in any of {len(cases)} cases, with up to {_MOST_STAGES} stages.",
        f"With {_STAGES} stages and {_MICRO_BATCHES} micro-batches, on the virtual clock:",
        f"{'':34}{'yours':>8}{'1F1B':>8}",
        f"{'bubble':34}{yours.bubble:>8.1%}{usual.bubble:>8.1%}",
        f"{'most micro-batches in memory':34}{yours.in_flight:>8g}{usual.in_flight:>8g}",
    ]
    return True, "\n".join(rows)


def _costs(schedule: Any, chunks: int) -> _Costs:
    settings = {
        "model": Profile(megabytes=0.001, layers=_STAGES * chunks, samples_per_second=_SAMPLES_A_SECOND),
        "workers": _STAGES,
        "pipeline_parallel": _STAGES,
        "virtual_stages": chunks,
        "schedule": schedule,
        "accumulate": _MICRO_BATCHES,
        "batch_size": 1,
    }
    run = start(settings, _CLUSTER, saved=False).wait()
    held = (
        most_in_flight(actions_of(schedule, stage, _STAGES, _MICRO_BATCHES, chunks))
        for stage in range(_STAGES)
    )
    return _Costs(1 - run.throughput / (_STAGES * _SAMPLES_A_SECOND), max(held) / chunks)


def _takes(function: Any, count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True
