"""A server's part of one key, and the rules for when it is updated and when it may be read."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from labkit.comm.endpoint import Handle
from labkit.comm.message import Message
from labkit.compression.codec import Codec
from labkit.device import Array
from labkit.optimizer import State


@dataclass
class Shard:
    key: str
    start: int
    value: Array
    pushers: list[int]
    servers: list[int]  # all that hold a part of the key
    max_lag: float | None  # as in `ServerStore`
    codec: Codec | None

    state: State = field(default_factory=dict)
    total: Array | None = None  # where pushes are summed
    version: int = 0  # the number of updates so far
    queued: dict[int, deque[Message]] = field(default_factory=dict)  # pushes not yet applied, by rank
    applied: Counter[int] = field(default_factory=Counter)  # pushes, by rank
    readers: list[Message] = field(default_factory=list)  # requests that wait for an answer
    lent: list[Handle] = field(default_factory=list)  # replies that are reading `value`
    pulled: dict[int, tuple[int, Array]] = field(default_factory=dict)  # by rank: the version, and its value
    outcomes: dict[int, dict[str, int]] = field(default_factory=dict)  # of the last push by rank; -1: round

    @property
    def synchronous(self) -> bool:
        return self.max_lag is None

    def due(self) -> Iterator[list[Message]]:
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

    def room_for_sum(self, weights: Array) -> Array:
        if self.total is None or self.total.dtype != weights.dtype:
            self.total = weights.copy()
        return self.total

    def may_read(self, after: int, finished: set[int]) -> bool:
        """Whether a worker that has pushed `after` times may have the value now."""
        if self.max_lag is None:
            return self.version >= after
        if self.max_lag == math.inf:
            return True
        slowest = min((self.applied[rank] for rank in self.pushers if rank not in finished), default=after)
        return after - slowest <= self.max_lag

    def deserter(self, finished: set[int]) -> int | None:
        """A rank that has finished without the push that an open round needs."""
        if not (self.synchronous and self.queued and finished):
            return None
        return next((rank for rank in self.pushers if rank in finished and rank not in self.queued), None)
