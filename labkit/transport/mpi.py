"""MPI's own allreduce, for processes that an MPI launcher has started. Other messages keep to sockets."""

import sys
import zlib
from collections.abc import Callable
from typing import Any

from labkit.comm.group import Group
from labkit.device import Array
from labkit.transport.endpoint import SocketEndpoint

_SPINS = 2000  # tests of a request before the core is given up between them
_PAUSE = 1e-4  # seconds between later tests
_TAGS = 32_000  # every MPI has at least so many
_MOST_VALUES = 2**31 - 1  # a count is a C int


def world_rank() -> int | None:
    """This process's rank, if it is part of an MPI job. MPI is never started just to ask."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi and mpi.Is_initialized() and mpi.COMM_WORLD.size > 1:
        return mpi.COMM_WORLD.rank
    return None


class MpiAllreduce:
    def __init__(self, endpoint: SocketEndpoint):
        self._endpoint = endpoint
        self._communicators: dict[str, Any] = {}  # by message space, as lanes may sum at the same time
        self._busy: set[str] = set()

    def try_sum(self, x: Array, group: Group, barrier: Callable[[], None]) -> bool:
        """As `Endpoint.native_allreduce`."""
        if not _mpi_can_sum(x):
            return False
        mpi = sys.modules["mpi4py.MPI"]
        barrier()
        if group.space not in self._communicators:
            self._communicators[group.space] = self._new_communicator(mpi.COMM_WORLD, group)
        request = self._communicators[group.space].Iallreduce(mpi.IN_PLACE, x)
        self._busy.add(group.space)
        tests = 0
        while not request.Test():  # not `Wait`, which a run that has failed could not interrupt
            tests += 1
            self._endpoint.waits.sleep(0 if tests < _SPINS else _PAUSE)
        self._busy.discard(group.space)
        self._endpoint.libraries_used.add("mpi")
        return True

    def close(self) -> None:
        """A communicator with an abandoned request cannot be freed."""
        for space in self._communicators.keys() - self._busy:
            self._communicators.pop(space).Free()

    def _new_communicator(self, world: Any, group: Group) -> Any:
        """This blocks beyond interruption, so the ranks must first have met at a barrier."""
        members = world.group.Incl([self._endpoint.contacts[address].mpi_rank for address in group.workers])
        communicator = world.Create_group(members, zlib.crc32(group.space.encode()) % _TAGS)
        members.Free()
        return communicator


def _mpi_can_sum(x: Array) -> bool:
    has_mpi_type = x.dtype.isnative and x.dtype.kind in "iufc" and x.dtype != "float16"
    return has_mpi_type and x.size <= _MOST_VALUES
