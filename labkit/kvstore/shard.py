"""A server's part of one key, and the rules for when it is updated and when it may be read."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from labkit.comm.endpoint import Handle
from labkit.compression.codec import Codec
from labkit.device import Array
from labkit.kvstore.messages import Received, ShardName
from labkit.kvstore.store import Outcome
from labkit.nn.own_optimizer import OptimizerShare
from labkit.optimizer import State

EVERYONE = -1  # stands for the rank behind a synchronous update


class Snapshot(NamedTuple):
    """The weights as a worker last pulled them, from which its next gradient will come."""

    version: int
    value: Array | None


@dataclass
class Shard:
    name: ShardName
    value: Array
    pushers: list[int]
    servers: list[int]  # all that hold a part of the key
    max_lag: float | None  # as in `ServerStore.max_lag`
    codec: Codec | None

    state: State = field(default_factory=dict)  # the optimizer's
    share: OptimizerShare | None = None  # of the model's own optimizer, if it has one
    version: int = 0  # the number of updates so far
    total: Array | None = None  # where pushes are summed
    readers: list[Received] = field(default_factory=list)  # requests that wait for an answer
    lent: list[Handle] = field(default_factory=list)  # replies that are still reading `value`

    # By rank:
    queued: dict[int, deque[Received]] = field(default_factory=dict)  # pushes that are not yet applied
    applied: Counter[int] = field(default_factory=Counter)  # how many have been
    reached: dict[int, tuple[int, int]] = field(default_factory=dict)  # its next step, and `Update.seen`
    pulled: dict[int, Snapshot] = field(default_factory=dict)
    outcomes: dict[int, Outcome] = field(default_factory=dict)  # of the last push
    _applied_before: dict[int, int] = field(default_factory=dict)  # as `reached`, at a restart

    @property
    def synchronous(self) -> bool:
        return self.max_lag is None

    def restore_places(self, leads: list[int], reached: list[list[int]]) -> None:
        self.applied = Counter(dict(enumerate(leads)))
        self.reached = {rank: (step, seen) for rank, (step, seen) in enumerate(reached)}
        self._applied_before = {rank: step for rank, (step, _) in self.reached.items()}

    def has_applied(self, rank: int, step: int) -> bool:
        """Whether it got this push before a restart, when another shard did not."""
        return 0 <= step < self._applied_before.get(rank, 0)

    def add_push(self, push: Received) -> None:
        self.queued.setdefault(push.rank, deque()).append(push)

    def due(self) -> Iterator[list[Received]]:
        """The groups of pushes that can be applied now, each as one update.

        A synchronous round needs one push from each distinct rank, so a second push waits for the next
        round. It is summed in rank order, whatever the order of arrival.
        """
        needed = len(self.pushers) if self.synchronous else 1
        while len(self.queued) >= needed:
            ranks = sorted(self.queued)
            pushes = [self.queued[rank].popleft() for rank in ranks]
            self.queued = {rank: rest for rank, rest in self.queued.items() if rest}
            self.applied.update(ranks)
            yield pushes

    def may_read(self, after: int, finished: set[int]) -> bool:
        """Whether a worker that has pushed `after` times may have the value now."""
        if self.max_lag is None:
            return self.version >= after
        if self.max_lag == math.inf:
            return True
        still_training = [rank for rank in self.pushers if rank not in finished]
        slowest = min((self.applied[rank] for rank in still_training), default=after)
        return after - slowest <= self.max_lag

    def outcome_for(self, rank: int) -> Outcome:
        return self.outcomes.get(EVERYONE if self.synchronous else rank) or Outcome()

    def check_round_can_close(self, finished: set[int]) -> None:
        """Raise if an open round needs a push from a rank that has finished, as it would wait for ever."""
        if not (self.synchronous and self.queued and finished):
            return
        for rank in self.pushers:
            if rank in finished and rank not in self.queued:
                raise RuntimeError(
                    f"rank {rank} finished after {self.applied[rank]} pushes of key {self.name.key}, but "
                    f"rank {min(self.queued)} has pushed again; in a synchronous store all must push equally "
                    "often"
                )
