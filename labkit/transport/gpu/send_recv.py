"""Messages from GPU to GPU, by NCCL's send and recv.

NCCL needs both ends at once, and knows nothing of tags or priorities. So the message itself is only an offer,
which travels like any other. When the receiver gets to it, it asks for the array, and both ends call NCCL.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import cupy
import msgpack

from labkit.comm.channel import NOTHING
from labkit.comm.endpoint import RawMessage
from labkit.comm.lanes import Lanes
from labkit.device import Array
from labkit.transport.endpoint import SocketEndpoint
from labkit.transport.gpu.collectives import transfer
from labkit.transport.gpu.events import Event, record_event
from labkit.transport.gpu.nccl_thread import Members, NcclCall
from labkit.transport.waits import RECEIPT, Future

_OFFER = b"\xc1"  # starts an offer's header; msgpack, which makes the others, never writes this byte
_REQUESTS = "nccl requests"  # a message space


class _Offer(NamedTuple):
    array: Array
    ready: Event  # after the kernels that wrote it
    sent: Future


class NcclSendRecv:
    """`run(members, space, calls, ready, nbytes)` makes calls to NCCL under the members' locks."""

    def __init__(
        self,
        endpoint: SocketEndpoint,
        lanes: Lanes,
        run: Callable[[Members, str, Sequence[NcclCall], Event, int], None],
    ):
        self.offers: dict[int, _Offer] = {}  # by number, until they have been sent
        self._endpoint = endpoint
        self._lanes = lanes
        self._run = run
        self._numbers = itertools.count()
        self._request_locks = [threading.Lock() for _ in range(endpoint.workers)]  # one at a time to each
        endpoint.inbox.subscribe(_REQUESTS, self._on_request)

    def offer(self, x: Array, to: int, header: bytes) -> tuple[bytes, Future]:
        """The header to send in place of `x`, and the handle that completes once `x` has been fetched."""
        number = next(self._numbers)
        sent = Future(self._endpoint.waits, RECEIPT, to)
        self.offers[number] = _Offer(x, record_event(), sent)
        return _OFFER + msgpack.packb([number, x.size, x.dtype.str, header]), sent

    def fetch(self, message: RawMessage) -> RawMessage:
        """If `message` is an offer, the message that it stands for."""
        if not message.header.startswith(_OFFER):
            return message
        endpoint, sender = self._endpoint, message.source
        number, size, dtype, header = msgpack.unpackb(message.header.removeprefix(_OFFER))
        x = cupy.empty(size, dtype)
        ready = record_event()  # the pool may have handed out memory that kernels still queued are using
        endpoint.waits.acquire(self._request_locks[sender])
        endpoint.post(NOTHING, sender, _REQUESTS, msgpack.packb(number), 0)
        self._transfer(sender, endpoint.address, x, ready)
        self._request_locks[sender].release()
        return replace(message, header=header, data=x)

    def _on_request(self, request: RawMessage) -> None:
        number = msgpack.unpackb(request.header)
        self._lanes.spawn(f"nccl to {request.source}", partial(self._send, number, request.source))

    def _send(self, number: int, to: int) -> None:
        offer = self.offers[number]
        self._transfer(self._endpoint.address, to, offer.array, offer.ready)
        del self.offers[number]
        offer.sent.set_result()

    def _transfer(self, sender: int, receiver: int, x: Array, ready: Event) -> None:
        """Both ends call this."""
        members = tuple(sorted([sender, receiver]))
        if self._endpoint.address == sender:
            call = transfer("send", x, members.index(receiver))
        else:
            call = transfer("recv", x, members.index(sender))
        self._run(members, f"nccl from {sender}", [call], ready, x.nbytes)
