"""Allreduce among ranks that share memory, with no message but a note that says where each array lies.

Every rank sums one chunk of all the arrays, a cache-sized block at a time, and writes each block back to
all of them while it is still in cache. So each value crosses the memory bus once in each direction.
Terms are added in the order of the ring, whose very bits this gives.

A rank sleeps on a pipe until a peer's note comes. That takes one wake-up, where a message takes two: one
for the thread that reads the socket, and one for the thread that waits.
"""

import os
import select
import struct
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING

import msgpack
import numpy as np

from labkit.comm.allreduce import suits_ring
from labkit.comm.channel import NOTHING
from labkit.comm.collectives import boundaries
from labkit.device import Array, blocks
from labkit.runtime.dask.links import SMALL
from labkit.runtime.failure import MESSAGE

if TYPE_CHECKING:
    from labkit.runtime.dask.endpoint import SocketEndpoint

_MOST_RANKS, _MOST_ROOMS = 16, 8  # in a room, every pair has a pipe each way
_NOTE = struct.Struct("<Iiq")  # a checksum of the call, and the file and offset of an array


class Rooms:
    """One rank's, by message space. A group that has none sums by messages."""

    def __init__(self, endpoint: "SocketEndpoint"):
        self._endpoint = endpoint
        self._rooms: dict[str, _Room | None] = {}

    def allreduce(
        self, x: Array, addresses: Sequence[int], space: str, call: str, meet: Callable[[], None]
    ) -> bool:
        """As `Endpoint.native_allreduce`."""
        if not suits_ring(x, len(addresses)):
            return False
        if space not in self._rooms:
            self._open(addresses, space, meet)
        if room := self._rooms[space]:
            room.allreduce(x, call, meet)
        return room is not None

    def part(self) -> None:
        for room in filter(None, self._rooms.values()):
            room.part()

    def close(self) -> None:
        for room in filter(None, self._rooms.values()):
            room.close()
        self._rooms.clear()

    def _open(self, addresses: Sequence[int], space: str, meet: Callable[[], None]) -> None:
        self._rooms[space] = None
        domains = {self._endpoint.contacts[address].domain for address in addresses}
        if 1 < len(addresses) <= _MOST_RANKS and len(domains) == 1 and None not in domains:
            meet()
            crowded = sum(map(bool, self._rooms.copy().values())) >= _MOST_ROOMS
            room = self._rooms[space] = _Room(self._endpoint, addresses, space)
            if not room.open(willing=not crowded):
                self._rooms[space] = None


class _Room:
    """The pipes of one group. All its members make one together."""

    def __init__(self, endpoint: "SocketEndpoint", addresses: Sequence[int], space: str):
        self._endpoint, self._space = endpoint, space
        self._rank, self._size = addresses.index(endpoint.address), len(addresses)
        # From the left neighbour on, round the ring.
        self._peers = [addresses[(self._rank - hop) % self._size] for hop in range(1, self._size)]
        self._addresses = list(addresses)
        self._files: list[int] = []
        self._inboxes: dict[int, _Inbox] = {}
        self._outboxes: list[int] = []
        self._trays = [endpoint.arena.empty((SMALL,), "uint8") for _ in range(2)]
        self._tray_places = [endpoint.arena.locate(tray) for tray in self._trays]
        self._turn = 0

    def open(self, willing: bool) -> bool:
        """It opens only if all are `willing`."""
        endpoint, space = self._endpoint, f"{self._space} pipes"
        for peer in self._peers:
            self._files += (pipe := os.pipe())
            self._inboxes[peer] = _Inbox(pipe[0], peer)
            endpoint.post(NOTHING, peer, space, msgpack.packb(willing and pipe[1]), 0)
        offers = {peer: msgpack.unpackb(endpoint.take(space, peer).header) for peer in self._peers}
        if not (willing and all(offers.values())):
            self.close()
            return False
        for peer, file in offers.items():
            try:  # for reading too, so that a write never meets a broken pipe
                self._files.append(os.open(f"/proc/{endpoint.contacts[peer].pid}/fd/{int(file)}", os.O_RDWR))
            except OSError as error:
                endpoint.lose(peer, error)
            self._outboxes.append(self._files[-1])
        return True

    def close(self) -> None:
        while self._files:
            os.close(self._files.pop())

    def allreduce(self, x: Array, call: str, meet: Callable[[], None]) -> None:
        checksum = zlib.crc32(call.encode())
        if x.nbytes < SMALL:
            self._sum_everything(x, checksum, meet)
        else:
            self._sum_one_chunk(x, checksum, meet)

    def _sum_everything(self, x: Array, checksum: int, meet: Callable[[], None]) -> None:
        """One round of notes is enough if trays take turns: nobody can get two calls ahead of a reader."""
        self._turn ^= 1
        tray = self._trays[self._turn][: x.nbytes].view(x.dtype)
        tray[...] = x
        places = self._swap_notes(checksum, self._tray_places[self._turn], meet)
        arrays = [self._view(each, places[each], x) if each in places else tray for each in self._addresses]
        for owner, (start, stop) in enumerate(pairwise(boundaries(x.size, self._size))):
            first, second, *others = (
                array[start:stop] for array in arrays[owner + 1 :] + arrays[: owner + 1]
            )
            total = np.add(first, second, out=x[start:stop])
            for term in others:
                total += term

    def _sum_one_chunk(self, x: Array, checksum: int, meet: Callable[[], None]) -> None:
        arena, shared = self._endpoint.arena, x
        start, stop = boundaries(x.size, self._size)[self._rank : self._rank + 2]
        if (place := arena.locate(x)) is None:  # an ordinary array: lend a copy of the others' chunks
            place = arena.locate(shared := arena.empty(x.shape, x.dtype))
            shared[:start], shared[stop:] = x[:start], x[stop:]
        places = self._swap_notes(checksum, place, meet)
        chunks = [self._view(peer, places[peer], x)[start:stop] for peer in reversed(self._peers)]
        chunks.append(x[start:stop])
        for part in blocks(chunks[0]):
            total, *terms = [chunk[part] for chunk in chunks]
            for term in terms:
                total += term
            for term in terms:
                term[...] = total
        self._swap_notes(checksum, place, meet)
        if shared is not x:
            x[:start], x[stop:] = shared[:start], shared[stop:]

    def _view(self, peer: int, place: Sequence[int], like: Array) -> Array:
        return self._endpoint.peer_view(peer, place, like.size, like.dtype)

    def _swap_notes(
        self, checksum: int, place: tuple[int, int] | None, meet: Callable[[], None]
    ) -> dict[int, list[int]]:
        """If the ranks are in different calls, `meet` raises the error that names both."""
        note, places = _NOTE.pack(checksum, *place or ()), {}
        for outbox in self._outboxes:
            os.write(outbox, note)
        for peer, inbox in self._inboxes.items():
            self._endpoint.waits.until(
                inbox, partial(self._look_left, meet) if peer == self._peers[0] else None
            )
            theirs, *places[peer] = _NOTE.unpack(os.read(inbox.file, _NOTE.size))
            if theirs != checksum:
                meet()
        self._endpoint.progress += 1
        return places

    def _look_left(self, meet: Callable[[], None]) -> None:
        """A rank's note precedes its next call's messages, so a message with no note is from another call."""
        left = self._peers[0]
        if self._endpoint.intake.has(self._space, left) and not self._inboxes[left].done:
            meet()

    def part(self) -> None:
        """A last message, without which a peer still to read our note would seem to wait for us in vain."""
        for peer in self._peers:
            self._endpoint.post(NOTHING, peer, f"{self._space} pipes", b"", 0)


class _Inbox:
    """The pipe from one peer, as something to wait for."""

    wants = MESSAGE

    def __init__(self, file: int, peer: int):
        self.file, self.peer = file, peer
        self._poll = self._watcher()

    @property
    def done(self) -> bool:
        """Any thread may ask, and a poll object serves one at a time."""
        return bool(self._watcher().poll(0))

    def block(self, seconds: float) -> bool:
        return bool(self._poll.poll(seconds * 1e3))

    def _watcher(self) -> "select.poll":
        (poll := select.poll()).register(self.file, select.POLLIN)
        return poll
