"""A benchmark of collectives, with the columns of NVIDIA's nccl-tests."""

import statistics
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from labkit.comm.allreduce import ALGORITHMS
from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.device import Array, Phantom, beside, has_values, to_host
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.registry import name_of
from labkit.plots.figure import Picture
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


def bench(
    collective: str = "allreduce",
    *,
    sizes: Iterable[int] = _SIZES,
    algorithms: Iterable[Any] = ("auto",),
    cluster: Any = None,
    **settings: Any,
) -> "Bench":
    """Time a collective on float32 arrays of these sizes in bytes, and check its results."""
    check_choice("collective", collective, BUS_FACTORS)
    if "algorithm" in settings:
        raise ConfigError("bench takes algorithms=, which may be one or a list.")
    algorithms = [algorithms] if isinstance(algorithms, str) or callable(algorithms) else list(algorithms)
    for algorithm in algorithms:
        if not callable(algorithm):
            check_choice("algorithm", algorithm, ["auto", *ALGORITHMS])
    if not algorithms or (collective != "allreduce" and algorithms != ["auto"]):
        raise ConfigError("algorithms should list one or more, and only allreduce has a choice of them.")
    sizes = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    if not (sizes and all(isinstance(size, int | np.integer) and size >= 4 for size in sizes)):
        raise ConfigError(f"sizes={sizes!r:.80} should be whole numbers of bytes, from 4 up.")
    if (deployment := Deployment(**settings)).workers < 2:
        raise ConfigError("A collective needs workers=2 or more.")
    cases = [(algorithm, int(size) // 4) for algorithm in algorithms for size in sizes]
    measure = partial(_measure_all, collective, cases, isinstance(cluster, VirtualCluster))
    results = run_function(measure, deployment, cluster)
    table = Bench(results[0], columns=["algorithm", "size", "time", "wrong"])
    table.insert(3, "algbw", table["size"] / table["time"])
    table.insert(4, "busbw", table["algbw"] * BUS_FACTORS[collective](deployment.workers))
    table.attrs = {"clock": results.run.clock, "transport": results.run._record.info.transport}
    return table


class Bench(pd.DataFrame):
    """A row a size and algorithm: `size` in bytes, `time` in seconds, and bandwidths in bytes a second."""

    @property
    def _constructor(self) -> type["Bench"]:
        return Bench

    def plot(self) -> Picture:  # type: ignore[override]
        """Time and bus bandwidth against size."""
        series = {str(name): rows for name, rows in self.groupby("algorithm", sort=False)}
        return bandwidth_figure(series, self.attrs.get("clock", ""))


def _measure_all(collective: str, cases: list[tuple[Any, int]], virtual: bool, comm: Comm) -> list[Any]:
    return [(name_of(how), *_measure(comm, collective, how, count, virtual)) for how, count in cases]


def _measure(
    comm: Comm, collective: str, algorithm: Any, count: int, virtual: bool
) -> tuple[int, float, float]:
    """Its bytes, its median seconds, and how many values were wrong. A virtual run's arrays have none."""
    length = max(count // comm.size, 1) if collective == "allgather" else count
    x = Phantom(length, "float32") if virtual else comm.empty(length, "float32")
    pattern = None if virtual else (np.arange(length) % _PERIOD).astype("float32")
    moments, wrong = [], np.full(1, np.nan if virtual else 0.0)
    for _ in range(1 if virtual else 1 + _REPEATS):
        if pattern is not None:
            x[...] = beside(x, pattern * (comm.rank + 1))
        comm.barrier()
        start = comm.time()
        result = getattr(comm, collective)(x, *[algorithm] * (collective == "allreduce"))
        result = x if result is None else result
        if has_values(result):
            to_host(result.reshape(-1)[:1])  # on a GPU, this waits for it
        moments.append((start, comm.time()))
        comm.barrier()  # so that checking does not take a core from a rank that is still being timed
        if pattern is not None:
            wrong += np.count_nonzero(to_host(result).reshape(-1) != _expected(comm, collective, pattern))
    # From when the last rank began, until the last was done.
    starts, ends = comm.allgather(np.array(moments[-_REPEATS:])).max(axis=0).T
    comm.allreduce(wrong)
    return (
        x.nbytes * (comm.size if collective == "allgather" else 1),
        statistics.median(ends - starts),
        wrong[0],
    )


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
