"""One NCCL operation at a time on each rank, in an order that cannot deadlock.

A rank's lanes communicate at the same time. If rank 0 launched A and then B, and rank 1 B and then A, each
GPU would wait for the other for ever. So an operation first takes a lock on every rank that it involves.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from labkit.comm.channel import NOTHING
from labkit.comm.endpoint import Vote
from labkit.transport.endpoint import SocketEndpoint


class GroupLock:
    """This rank's lock, and the ways to take it together with those of other ranks."""

    def __init__(self, endpoint: SocketEndpoint):
        self._endpoint = endpoint
        self._lock = threading.Lock()

    @contextmanager
    def held(self, members: Sequence[int], space: str, vote: Vote | None = None) -> Iterator[None]:
        """All `members` must be known to be in this call, or locks would be held while one is awaited."""
        if not (vote and self._take_at_once(vote)):
            self._take_in_order(sorted(members), f"{space} lock")
        yield
        self._lock.release()  # not after a failure, when the operation may still be on the GPU

    def _take_at_once(self, vote: Vote) -> bool:
        """The usual case, in log N messages: every member's lock is free."""
        got_mine = self._lock.acquire(blocking=False)
        all_got_theirs = vote(got_mine)
        if got_mine and not all_got_theirs:
            self._lock.release()
        return all_got_theirs

    def _take_in_order(self, members: list[int], space: str) -> None:
        """Each member waits for the one before it. Locks always taken in one order cannot deadlock."""
        position = members.index(self._endpoint.address)
        if position > 0:
            self._endpoint.take(space, members[position - 1])
        self._endpoint.waits.acquire(self._lock)
        if position + 1 < len(members):
            self._endpoint.post(NOTHING, members[position + 1], space, b"", 0)
