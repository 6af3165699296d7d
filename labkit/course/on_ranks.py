"""Running a student's answer on the virtual clock, and noting what it sends."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.course.trial import Trial
from labkit.errors import RunError
from labkit.runs.launch import start
from labkit.runs.run import Run
from labkit.runs.spmd import Results, spmd
from labkit.tools.bench import bench

CLUSTER = VirtualCluster(network="10gbe", gpu="cpu")
_TIMEOUT = 10  # real seconds for a rank that loops without a call to `Comm`
_LINES_SHOWN = 6  # of a rank's traceback
_COLLECTIVES = ("allreduce", "reduce_scatter", "allgather", "broadcast", "reduce", "gather", "scatter")
_SENDING = ("send", "isend", *_COLLECTIVES)


def on_ranks(trial: Trial, function: Callable[[Comm], Any], workers: int, servers: int = 0) -> Results:
    """`spmd`, where a rank that fails or hangs fails the trial."""
    try:
        return spmd(function, workers=workers, servers=servers, cluster=CLUSTER, timeout=_TIMEOUT)
    except RunError as error:
        ending = "\n".join(error.traceback.splitlines()[-_LINES_SHOWN:])
        hint = f"The rank's traceback ends:\n{ending}" if ending else "Every rank must make matching calls."
        trial.fail("every rank to finish", error.summary, hint)


def simulated(cluster: VirtualCluster, **settings: Any) -> Run:
    """A training run that leaves nothing among the student's saved runs."""
    return start(settings, cluster, saved=False).wait()


def ring_times(sizes: list[int], workers: int, rate: int, latency: str) -> list[float]:
    """The seconds of labkit's ring for each size, on ideal links of `rate` bytes a second."""
    links = VirtualCluster(gpu="cpu", bandwidth=f"{rate / 1e6} MB/s", link_efficiency=1, latency=latency)
    return list(bench(sizes=sizes, algorithms="ring", workers=workers, cluster=links)["time"])


class Call(NamedTuple):
    name: str
    values: int  # in the array that it was given
    to: int | None  # if it is a send


class Watched:
    """A `Comm` that keeps a list of the `calls` by which it sends."""

    def __init__(self, comm: Comm, calls: list[Call] | None = None):
        self._comm = comm
        self.calls = [] if calls is None else calls

    def group(self, *arguments: Any, **named: Any) -> "Watched":
        return Watched(self._comm.group(*arguments, **named), self.calls)

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._comm, name)
        if name not in _SENDING:
            return method

        def noted(*arguments: Any, **named: Any) -> Any:
            given = inspect.signature(method).bind(*arguments, **named).arguments
            self.calls.append(Call(name, getattr(given["x"], "size", 0), given.get("to")))
            return method(*arguments, **named)

        return noted


def in_words(calls: list[Call]) -> str:
    """
    >>> in_words([Call("allgather", 4, None), Call("send", 2, 1)]), in_words([])
    ('allgather of 4 values, send of 2 values', 'no communication')
    """
    listed = [f"{call.name} of {call.values} values" for call in calls[:6]]
    return ", ".join(listed + ["..."] * (len(calls) > 6)) or "no communication"
