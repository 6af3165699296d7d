"""Grading a user's allreduce on the virtual cluster."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np

from labkit.comm.allreduce import Algorithm, ring_allreduce
from labkit.comm.channel import Channel, context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.comm.group import Group
from labkit.config.cluster import VirtualCluster
from labkit.device import Array
from labkit.errors import ConfigError, RunError, counted
from labkit.runs.spmd import spmd

_MOST_RANKS = 9
_TIMED_RANKS, _TIMED_LENGTH = 8, 1 << 20
_TIMEOUT = 10  # real seconds for a rank that loops without a call to `Comm`
_MOST_MESSAGES = 20_000  # from one rank in one small case; more is taken for an endless loop
_CLUSTER = VirtualCluster(network="10gbe", gpu="cpu")


@dataclass(frozen=True)
class Costs:
    """Of the busiest rank, and the time until the last is done."""

    messages: int
    bytes: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Check:
    """`passed`, and a text: the first wrong case, or the costs beside the ring's."""

    passed: bool
    text: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.text


def check(function: Algorithm) -> Check:
    """Test `function(comm, x)`, which must sum `x` over all ranks in place, by point-to-point calls alone."""
    if not callable(function):
        raise ConfigError(f"check takes a function of (comm, x); got {function!r:.80}.")
    name = getattr(function, "__name__", "The function")
    cases = [*_cases(), (_TIMED_RANKS, _TIMED_LENGTH)]
    try:
        results = spmd(
            partial(_try_all, function, cases), workers=_MOST_RANKS, cluster=_CLUSTER, timeout=_TIMEOUT
        )
    except RunError as error:
        ranks, length = cases[int(error.run.metrics["value"].max())] if len(error.run.metrics) else cases[0]
        case = f"{counted(ranks, 'rank')} and {counted(length, 'value')}"
        reason = error.summary.partition(f"{_Wrong.__name__}: ")[2] or str(error)
        return Check(False, f"{name} fails with {case}.\n{reason}")
    columns = [_busiest([rank[which] for rank in results[:_TIMED_RANKS]]) for which in (0, 1)]
    rows = [
        f"{name} is right in all {len(cases)} cases, with 1 to {_MOST_RANKS} ranks.",
        f"Summing {_TIMED_LENGTH * 4 / 1e6:.1f} MB over {_TIMED_RANKS} ranks on a virtual 10 GbE network:",
        f"{'':30}{'yours':>10}{'the ring':>10}",
        f"{'messages from the busiest rank':30}" + "".join(f"{c.messages:>10}" for c in columns),
        f"{'MB from the busiest rank':30}" + "".join(f"{c.bytes / 1e6:>10.2f}" for c in columns),
        f"{'virtual time (ms)':30}" + "".join(f"{c.seconds * 1e3:>10.2f}" for c in columns),
    ]
    return Check(True, "\n".join(rows))


def _cases() -> Iterator[tuple[int, int]]:
    """(ranks, length), plainest first: one that divides evenly, then odd, short and empty ones."""
    for lengths in (lambda n: [4 * n], lambda n: [4 * n + 1, 101], lambda n: [n - 1, 1], lambda n: [0]):
        for ranks in range(1, _MOST_RANKS + 1):
            yield from (
                (ranks, length) for length in dict.fromkeys(lengths(ranks)) if length or lengths(2) == [0]
            )


def _busiest(costs: list[Costs]) -> Costs:
    return Costs(*map(max, zip(*map(dataclasses.astuple, costs), strict=True)))


class _Wrong(Exception):
    """The function ran, and did not do its job."""


class _Counting(Channel):
    """Point-to-point calls only, counted."""

    sent: list[tuple[int, int, Handle]]  # to whom, how many bytes, and whether it has been received

    def isend(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> Handle:
        handle = super().isend(x, to, meta, priority)
        self.sent.append((to, x.nbytes, handle))
        if len(self.sent) > _MOST_MESSAGES:
            raise _Wrong(f"Rank {self.rank} has sent {_MOST_MESSAGES} messages, and is still going.")
        return handle

    def group(self, ranks: Any, tag: str = "") -> "_Counting":
        group = super().group(ranks, tag)
        group.sent = self.sent
        return group

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(Comm, name) and not name.startswith("_"):
            raise _Wrong(f"It calls comm.{name}. Use only send, isend, recv and probe.")
        raise AttributeError(f"comm has no {name!r}")


def _try_all(function: Algorithm, cases: list[tuple[int, int]], comm: Comm) -> list[Costs | None]:
    """One simulation runs every case, each on a group of the first ranks. The last is the ring's too."""
    costs = []
    for number, (ranks, length) in enumerate(cases):
        comm.log("case", number)
        costs.append(_try(function, comm, ranks, length, f"case {number}"))
    return [costs[-1], _try(ring_allreduce, comm, *cases[-1], "ring")]


def _try(
    function: Callable[[Any, Array], Any], comm: Comm, ranks: int, length: int, tag: str
) -> Costs | None:
    if comm.rank >= ranks:
        comm.barrier()
        comm.barrier()
        return None
    channel = _Counting(context_of(comm), Group(workers=range(ranks), space=tag))
    channel.sent = []
    # Whole numbers, so that any order of summing gives exactly the same.
    inputs = np.random.default_rng([ranks, length]).integers(1, 100, (ranks, length)).astype("float32")
    x, start = inputs[comm.rank].copy(), comm.time()
    returned = function(channel, x)
    seconds = comm.time() - start
    _judge(comm.rank, x, inputs, returned)
    x[...] = np.nan  # the caller owns it again, so a rank that is still reading it will be wrong
    comm.barrier()
    if unread := [to for to, _, handle in channel.sent if not handle.done]:
        raise _Wrong(f"Rank {comm.rank} sends rank {unread[0]} a message that is never received.")
    comm.barrier()
    return Costs(len(channel.sent), sum(nbytes for _, nbytes, _ in channel.sent), seconds)


def _judge(rank: int, x: Array, inputs: Array, returned: Any) -> None:
    total = inputs.sum(axis=0)
    if np.array_equal(x, total):
        return
    at = int(np.argmax(x != total))
    terms = " + ".join(f"{value:g}" for value in inputs[:, at])
    hint = ""
    if isinstance(returned, np.ndarray) and np.array_equal(returned, total):
        hint = " It returns the sum, but must leave it in x: write x[:] = ..."
    elif np.isnan(x[at]):
        hint = " A rank has returned while its array was still lent: wait on each isend, or use send."
    raise _Wrong(f"On rank {rank}, x[{at}] is {x[at]:g}, and should be {terms} = {total[at]:g}.{hint}")
