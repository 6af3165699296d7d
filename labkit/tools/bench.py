"""A benchmark of collectives, with the columns of NVIDIA's nccl-tests."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from labkit.comm.allreduce import ALGORITHMS
from labkit.comm.channel import context_of
from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.config.deployment import Deployment
from labkit.device import Array, beside, has_values, to_host
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.registry import name_of
from labkit.plots.picture import Picture
from labkit.plots.sweeps import bandwidth_figure
from labkit.runs.spmd import run_function

# For N workers, the bytes that the best algorithm puts on each link, over those of the array.
BUS_FACTORS: dict[str, Callable[[int], float]] = {
    "allreduce": lambda n: 2 * (n - 1) / n,
    "reduce_scatter": lambda n: (n - 1) / n,
    "allgather": lambda n: (n - 1) / n,
    "broadcast": lambda n: 1,
    "reduce": lambda n: 1,
}
_SIZES = [4**power for power in range(5, 14)]  # 1 KiB to 64 MiB
_REPEATS = 7  # after one to warm up
_PERIOD = 251  # of the values, which are whole numbers so that sums are exact
_VALUE_BYTES = 4  # of a float32


class _Case(NamedTuple):
    algorithm: Any  # a name or a function
    values: int  # in the whole array


class _Row(NamedTuple):
    algorithm: str
    size: int  # bytes
    time: float  # the median, in seconds
    wrong: float  # how many values were; NaN if the arrays have none


def bench(
    collective: str = "allreduce",
    *,
    sizes: Iterable[int] = _SIZES,
    algorithms: Iterable[Any] = ("auto",),
    cluster: Any = None,
    **settings: Any,
) -> "Bench":
    """Time a collective on float32 arrays of several sizes, check its results, and return a `Bench`.

    `collective` is `"allreduce"`, `"reduce_scatter"`, `"allgather"`, `"broadcast"` or `"reduce"`. `sizes` are
    in bytes, and by default go from 1 KiB to 64 MiB. For an allreduce, `algorithms` lists the names or
    functions to compare. The other settings are those in docs/settings.md#where.
    """
    check_choice("collective", collective, BUS_FACTORS)
    if "algorithm" in settings:
        raise ConfigError("bench takes algorithms=, which may be one or a list.")
    algorithms = _checked_algorithms(algorithms, collective)
    sizes = _checked_sizes(sizes)
    deployment = Deployment(**settings)
    if deployment.workers < 2:
        raise ConfigError("A collective needs workers=2 or more.")
    cases = [_Case(algorithm, int(size) // _VALUE_BYTES) for algorithm in algorithms for size in sizes]
    results = run_function(partial(_measure_all, collective, cases), deployment, cluster)
    table = Bench(results[0], columns=list(_Row._fields))
    table.insert(3, "algbw", table["size"] / table["time"])
    table.insert(4, "busbw", table["algbw"] * BUS_FACTORS[collective](deployment.workers))
    table.attrs = {"clock": results.run.clock, "transport": results.run._record.info.transport}
    return table


class Bench(pd.DataFrame):
    """What `bench` returns: a DataFrame with a row for each `algorithm` and `size`.

    `time` is in seconds, and `wrong` counts the values that came out wrong. `algbw` is the size over the
    time, in bytes a second. `busbw` scales that to the bytes that each link must carry, so that you can
    compare it with the link's rate.
    """

    @property
    def _constructor(self) -> type["Bench"]:
        return Bench

    def plot(self) -> Picture:  # type: ignore[override]
        """Plot the time and `busbw` against the size, with a line for each algorithm."""
        series = {str(name): rows for name, rows in self.groupby("algorithm", sort=False)}
        return bandwidth_figure(series, self.attrs.get("clock", ""))


def _checked_algorithms(given: Any, collective: str) -> list[Any]:
    algorithms = [given] if isinstance(given, str) or callable(given) else list(given)
    for algorithm in algorithms:
        if not callable(algorithm):
            check_choice("algorithm", algorithm, ["auto", *ALGORITHMS])
    if not algorithms or (collective != "allreduce" and algorithms != ["auto"]):
        raise ConfigError("algorithms should list one or more, and only allreduce has a choice of them.")
    return algorithms


def _checked_sizes(given: Any) -> list[int]:
    sizes = list(given) if isinstance(given, Iterable) else [given]
    if not (sizes and all(isinstance(size, int | np.integer) and size >= _VALUE_BYTES for size in sizes)):
        raise ConfigError(f"sizes={sizes!r:.80} should be whole numbers of bytes, from {_VALUE_BYTES} up.")
    return sizes


def _measure_all(collective: str, cases: list[_Case], comm: Comm) -> list[_Row]:
    return [_measure(comm, collective, case) for case in cases]


def _measure(comm: Comm, collective: str, case: _Case) -> _Row:
    parts = comm.size if collective == "allgather" else 1  # as in nccl-tests, its size is that of the result
    x = context_of(comm).placeholder(max(case.values // parts, 1), "float32")
    if has_values(x):
        times, wrong = _time_and_check(comm, collective, case.algorithm, x)
    else:  # no bytes move, so there is nothing to warm up, and nothing to check
        _, start_and_end = _time_once(comm, collective, case.algorithm, x)
        times, wrong = [start_and_end], np.nan
    # From when the last rank began, until the last was done.
    starts, ends = comm.allgather(np.array(times)).max(axis=0).T
    all_wrong = np.array([wrong], "float64")
    comm.allreduce(all_wrong)
    return _Row(name_of(case.algorithm), x.nbytes * parts, statistics.median(ends - starts), all_wrong[0])


def _time_and_check(
    comm: Comm, collective: str, algorithm: Any, x: Array
) -> tuple[list[tuple[float, float]], float]:
    """The start and end of each repeat, and how many of this rank's values were wrong in all."""
    pattern = (np.arange(x.size) % _PERIOD).astype("float32")
    times = []
    wrong = 0
    for _ in range(1 + _REPEATS):
        x[...] = beside(x, pattern * (comm.rank + 1))
        result, start_and_end = _time_once(comm, collective, algorithm, x)
        times.append(start_and_end)
        wrong += int(np.count_nonzero(to_host(result).reshape(-1) != _expected(comm, collective, pattern)))
    return times[1:], wrong  # the first only warmed up


def _time_once(comm: Comm, collective: str, algorithm: Any, x: Array) -> tuple[Array, tuple[float, float]]:
    """The collective's result, and its start and end."""
    options = {"algorithm": algorithm} if collective == "allreduce" else {}
    comm.barrier()
    start = comm.time()
    returned = getattr(comm, collective)(x, **options)
    result = x if returned is None else returned
    if has_values(result):
        to_host(result.reshape(-1)[:1])  # on a GPU, this waits for it
    end = comm.time()
    comm.barrier()  # so that checking does not take a core from a rank that is still being timed
    return result, (start, end)


def _expected(comm: Comm, collective: str, pattern: Array) -> Array:
    """Rank r began with `pattern` times r + 1."""
    if collective == "allgather":
        return np.outer(np.arange(1, comm.size + 1, dtype="float32"), pattern).reshape(-1)
    if collective == "broadcast":
        return pattern
    if collective == "reduce" and comm.rank > 0:
        return pattern * (comm.rank + 1)
    total = pattern * (comm.size * (comm.size + 1) // 2)
    return split(total, comm.size)[comm.rank] if collective == "reduce_scatter" else total
