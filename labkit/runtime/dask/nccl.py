"""NCCL's allreduce, for ranks that each have a GPU of their own."""

from collections.abc import Sequence
from typing import Any

import cupy
import msgpack

from labkit.comm.channel import NOTHING
from labkit.device import Array
from labkit.runtime.dask.endpoint import SocketEndpoint

_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
_POLL = 5e-5  # seconds


def recorded(stream: Any = None) -> Any:
    """An event that is done once all that is now queued on a stream is. By default, the kernels' stream."""
    event = cupy.cuda.Event(block=True)  # waiting for it frees the core
    event.record(stream)
    return event


class NcclSums:
    def __init__(self, endpoint: SocketEndpoint):
        self._endpoint = endpoint
        self._communicators: dict[str, tuple[Any, Any]] = {}  # by message space, each with its stream

    @staticmethod
    def can_sum(x: Array) -> bool:
        return x.size > 0 and x.dtype.name in _TYPES

    def allreduce(self, x: Array, addresses: Sequence[int], space: str) -> None:
        """The ranks must have met at a barrier: making a communicator blocks with no timeout."""
        from cupy.cuda import nccl

        if space not in self._communicators:
            identity = self._share(nccl.get_unique_id, addresses, f"{space} nccl")
            communicator = nccl.NcclCommunicator(
                len(addresses), identity, addresses.index(self._endpoint.address)
            )
            self._communicators[space] = communicator, cupy.cuda.Stream(non_blocking=True)
        communicator, stream = self._communicators[space]
        stream.wait_event(recorded())
        kind = getattr(nccl, f"NCCL_{x.dtype.name.upper()}")
        communicator.allReduce(x.data.ptr, x.data.ptr, x.size, kind, nccl.NCCL_SUM, stream.ptr)
        summed = recorded(stream)
        while not summed.done:  # a dead peer raises nothing, so wait in a way that the run's end interrupts
            self._endpoint.sleep(_POLL)

    def close(self) -> None:
        while self._communicators:
            self._communicators.popitem()[1][0].abort()  # unlike `destroy`, it does not wait for peers

    def _share(self, make: Any, addresses: Sequence[int], space: str) -> Any:
        endpoint = self._endpoint
        if endpoint.address != addresses[0]:
            return msgpack.unpackb(endpoint.take(space, addresses[0]).header, use_list=False)
        header = msgpack.packb(identity := make())
        for address in addresses[1:]:
            endpoint.post(NOTHING, address, space, header, 0).wait()
        return identity
