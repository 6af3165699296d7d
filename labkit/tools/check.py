"""Grading a user's allreduce on the virtual cluster."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from labkit.comm.allreduce import Algorithm, ring_allreduce
from labkit.comm.channel import Channel, context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.comm.group import Group
from labkit.config.cluster import VirtualCluster
from labkit.config.validated import Count, checked
from labkit.device import Array
from labkit.errors import ConfigError, RunError, counted
from labkit.kvstore.policy import ServerPolicy
from labkit.kvstore.policy_choice import users_policy
from labkit.parallel.schedules import Schedule
from labkit.runs.spmd import spmd
from labkit.tools.check_policy import USUAL_WORKERS, check_policy
from labkit.tools.check_schedule import check_schedule, is_schedule

_MOST_RANKS = 9
_TIMEOUT = 10  # real seconds for a rank that loops without a call to `Comm`
_MOST_MESSAGES = 20_000  # from one rank in one small case; more is taken for an endless loop
_CLUSTER = VirtualCluster(network="10gbe", gpu="cpu")


class _Case(NamedTuple):
    ranks: int
    length: int


_TIMED = _Case(ranks=8, length=1 << 20)


@dataclass(frozen=True)
class Costs:
    """Of the busiest rank, and the time until the last is done."""

    messages: int
    bytes: int
    seconds: float


@dataclass(frozen=True, repr=False)
class Check:
    """What `check` returns. It is true if your code passed, and so is its attribute `passed`.

    Print it, or read its `text`, to see the first case that went wrong. For an allreduce that is right, the
    text sets its costs beside those of the ring.
    """

    passed: bool
    text: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.text


def check(function: Algorithm | Schedule | ServerPolicy, workers: int | None = None) -> Check:
    """Test an algorithm that you wrote on the virtual cluster, and return a `Check`.

    `function` is one of three things.

    - An allreduce, `function(comm, x)`. It must sum `x` over all ranks in place, with no other collective.
    - A pipeline's schedule, `function(stage, stages, micro_batches)`.
    - A `ServerPolicy`. It is tried with several numbers of workers, unless you give `workers`.
    """
    if policy := users_policy(function):
        counts = USUAL_WORKERS if workers is None else [checked("workers", workers, Count)]
        return Check(*check_policy(policy, counts))
    if workers is not None:
        raise ConfigError("check takes workers only with a ServerPolicy.")
    if not callable(function):
        raise ConfigError(
            f"check takes a function of (comm, x), a schedule or a policy; got {function!r:.80}."
        )
    name = getattr(function, "__name__", "The function")
    if is_schedule(function):
        return Check(*check_schedule(function, name))
    cases = [*_cases(), _TIMED]
    try:
        results = spmd(
            partial(_try_all, function, cases), workers=_MOST_RANKS, cluster=_CLUSTER, timeout=_TIMEOUT
        )
    except RunError as error:
        metrics = error.run.metrics  # each rank logs the number of every case that it starts
        case = cases[int(metrics["value"].max()) if len(metrics) else 0]
        _, _, complaint = error.summary.partition(f"{_Wrong.__name__}: ")
        size = f"{counted(case.ranks, 'rank')} and {counted(case.length, 'value')}"
        return Check(False, f"{name} fails with {size}.\n{complaint or error}")
    yours, ring = (_busiest(costs) for costs in zip(*results[: _TIMED.ranks], strict=True))
    megabytes = _TIMED.length * np.dtype("float32").itemsize / 1e6
    rows = [
        f"{name} is right in all {len(cases)} cases, with 1 to {_MOST_RANKS} ranks.",
        f"Summing {megabytes:.1f} MB over {_TIMED.ranks} ranks on a virtual 10 GbE network:",
        f"{'':30}{'yours':>10}{'the ring':>10}",
        f"{'messages from the busiest rank':30}{yours.messages:>10}{ring.messages:>10}",
        f"{'MB from the busiest rank':30}{yours.bytes / 1e6:>10.2f}{ring.bytes / 1e6:>10.2f}",
        f"{'virtual time (ms)':30}{yours.seconds * 1e3:>10.2f}{ring.seconds * 1e3:>10.2f}",
    ]
    return Check(True, "\n".join(rows))


def _cases() -> list[_Case]:
    """The plainest come first, so that the first to fail is the easiest to understand."""
    sizes = range(1, _MOST_RANKS + 1)
    even = [_Case(ranks, 4 * ranks) for ranks in sizes]
    uneven = [_Case(ranks, length) for ranks in sizes for length in (4 * ranks + 1, 101)]
    short = [_Case(ranks, length) for ranks in sizes for length in (ranks - 1, 1) if length > 0]
    empty = [_Case(ranks, 0) for ranks in sizes]
    return list(dict.fromkeys([*even, *uneven, *short, *empty]))  # each once


def _busiest(costs: Sequence[Costs]) -> Costs:
    return Costs(
        messages=max(each.messages for each in costs),
        bytes=max(each.bytes for each in costs),
        seconds=max(each.seconds for each in costs),
    )


class _Sent(NamedTuple):
    to: int
    nbytes: int
    handle: Handle


class _Wrong(Exception):
    """The function ran, and did not do its job."""


class _Counting(Channel):
    """Point-to-point calls only, counted."""

    sent: list[_Sent]

    def isend(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> Handle:
        handle = super().isend(x, to, meta, priority)
        self.sent.append(_Sent(to, x.nbytes, handle))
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


def _try_all(function: Any, cases: list[_Case], comm: Comm) -> tuple[Costs | None, Costs | None]:
    """One simulation runs every case. Return the function's costs in the last one, and the ring's."""
    for number, case in enumerate(cases):
        comm.log("case", number)
        costs = _try(function, comm, case, f"case {number}")
    return costs, _try(ring_allreduce, comm, cases[-1], "ring")


def _try(function: Algorithm, comm: Comm, case: _Case, space: str) -> Costs | None:
    """Run one case on the first ranks. The others only join in its two barriers."""
    if comm.rank >= case.ranks:
        comm.barrier()
        comm.barrier()
        return None
    channel = _Counting(context_of(comm), Group(workers=range(case.ranks), space=space))
    channel.sent = []
    # Whole numbers, so that any order of summing gives exactly the same.
    random = np.random.default_rng([case.ranks, case.length])
    inputs = random.integers(1, 100, (case.ranks, case.length)).astype("float32")
    x = inputs[comm.rank].copy()
    start = comm.time()
    returned = function(channel, x)
    seconds = comm.time() - start
    _judge(comm.rank, x, inputs, returned)
    x[...] = np.nan  # the caller owns it again, so a rank that is still reading it will be wrong
    comm.barrier()
    for sent in channel.sent:
        if not sent.handle.done:
            raise _Wrong(f"Rank {comm.rank} sends rank {sent.to} a message that is never received.")
    comm.barrier()
    return Costs(len(channel.sent), sum(sent.nbytes for sent in channel.sent), seconds)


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
