"""Groups: which ranks talk together, and how their messages are kept apart from other groups'."""

import zlib
from collections.abc import Iterable
from functools import cached_property


class Group:
    """Some of a run's workers, numbered from 0, followed by all of its servers.

    Every message is sent in a `space`, and can be received only in that one. Each member works out the name
    of its group's space by itself, so making a group takes no communication.
    """

    def __init__(self, workers: Iterable[int], servers: Iterable[int] = (), space: str = ""):
        self.workers = tuple(workers)  # their addresses, by rank
        self.servers = tuple(servers)
        self.addresses = self.workers + self.servers
        self.space = space

    def address_of(self, rank: int) -> int:
        if not 0 <= rank < len(self.addresses):
            raise ValueError(f"There is no rank {rank}; the workers are 0 to {len(self.workers) - 1}.")
        return self.addresses[rank]

    def rank_of(self, address: int) -> int:
        return self.addresses.index(address)

    def subgroup(self, ranks: list[int], tag: str) -> "Group":
        """These of the workers, in this order. A `tag` tells apart groups that have the same members.

        >>> Group(workers=[0, 2, 4, 6]).subgroup([3, 1], "pair").workers
        (6, 2)
        """
        size = len(self.workers)
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < size for rank in ranks):
            raise ValueError(f"A group lists distinct ranks from 0 to {size - 1}; got {ranks}.")
        checksum = zlib.crc32(str(ranks).encode())  # short, as the name travels with every message
        return Group([self.workers[rank] for rank in ranks], self.servers, f"{self.space}/{tag}#{checksum:x}")

    @cached_property
    def for_collectives(self) -> "Group":
        """The same members in another space, so that a collective never receives what `comm.send` sent."""
        return Group(self.workers, self.servers, self.space + "!")
