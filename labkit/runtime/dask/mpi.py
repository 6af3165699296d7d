"""MPI's own allreduce, for Dask workers that dask-mpi has started. Other messages keep to sockets."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any

from labkit.device import Array
from labkit.runtime.dask.waits import Waits

_SPINS = 2000  # tests of a request before the core is given up between them


def world_rank() -> int | None:
    """This process's rank, if it is part of an MPI job. MPI is never started just to ask."""
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi.COMM_WORLD.rank if mpi and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1 else None


class MpiSums:
    def __init__(self, waits: Waits):
        self._mpi = sys.modules["mpi4py.MPI"]
        self._waits = waits
        self._communicators: dict[str, Any] = {}  # by message space, as lanes may sum at the same time
        self._busy: set[str] = set()

    @staticmethod
    def can_sum(x: Array) -> bool:
        return x.dtype.isnative and x.dtype.kind in "iufc" and x.dtype != "float16" and x.size < 2**31

    def has(self, space: str) -> bool:
        return space in self._communicators

    def create(self, space: str, ranks: Sequence[int]) -> None:
        """This blocks beyond interruption, so the ranks must first have met at a barrier."""
        world = self._mpi.COMM_WORLD
        group = world.group.Incl(ranks)
        self._communicators[space] = world.Create_group(group, zlib.crc32(space.encode()) % 32_000)
        group.Free()

    def allreduce(self, space: str, x: Array) -> None:
        request = self._communicators[space].Iallreduce(self._mpi.IN_PLACE, x)
        self._busy.add(space)
        tests = 0
        while not request.Test():  # not `Wait`, which a run that has failed could not interrupt
            tests += 1
            self._waits.sleep(0 if tests < _SPINS else 1e-4)
        self._busy.discard(space)

    def close(self) -> None:
        """A communicator with an abandoned request cannot be freed."""
        for space in self._communicators.keys() - self._busy:
            self._communicators.pop(space).Free()
