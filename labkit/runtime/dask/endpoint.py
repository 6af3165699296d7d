"""A rank's `Endpoint` on a Dask worker: threads, sockets, shared memory and a real clock.

Between ranks that share memory, a large message is only an offset. The receiver reads straight from the
sender's arena and then sends a receipt, so the bytes are copied once.
"""

import itertools
import math
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from io import BufferedIOBase
from typing import Any

import msgpack
import numpy as np
from numpy.typing import DTypeLike

from labkit.comm.channel import NOTHING
from labkit.comm.endpoint import Endpoint, Handle, Parcel, name_of
from labkit.device import Array, Cost, Shape, on_gpu
from labkit.errors import Aborted
from labkit.record.events import Recorder
from labkit.runtime.dask.arena import Arena, PeerArena
from labkit.runtime.dask.links import SMALL, Frame, Listener, Outbound, Tls
from labkit.runtime.dask.mpi import MpiSums
from labkit.runtime.dask.waits import Promise, Threads, Waits
from labkit.runtime.failure import LANE, MESSAGE, RECEIPT, Failure
from labkit.runtime.mailbox import Mailbox

_DATA, _OFFSET, _RECEIPT = range(3)  # the kinds of frame
_SEGMENT = 1 << 20  # bytes read between signs of progress


@dataclass(frozen=True)
class Contact:
    """How to reach a rank."""

    ip: str
    port: int
    pid: int
    domain: str | None  # ranks with the same one use shared memory
    mpi_rank: int | None  # if MPI is to make the sums
    nccl: bool  # if NCCL is


class SocketEndpoint(Endpoint):
    def __init__(
        self,
        address: int,
        workers: int,
        hosts: Sequence[int],
        recorder: Recorder,
        ip: str,
        secret: bytes,
        shared: bool,
        tls: Tls | None,
        fail: Callable[[Failure], None],
    ):
        super().__init__(address, workers, hosts, recorder)
        self.waits = Waits(address)
        self.threads = Threads(address)
        self.contacts: Sequence[Contact] = ()  # by address; set before anything is sent
        self.received: Counter[int] = Counter()  # frames, by source
        self.progress = 0  # grows whenever bytes arrive
        self._fail = fail
        self._tls = tls
        self._mpi: MpiSums | None = None
        self._origin = time.perf_counter()
        self._arena = Arena(shared)
        self._peer_arenas: dict[int, PeerArena] = {}
        self._links: dict[int, Outbound] = {}
        self._mailbox = Mailbox()
        self._lock = threading.Lock()  # of the mailbox, and of making links and lanes
        self._loans: dict[int, tuple[Array, Promise | None]] = {}
        self._loan_numbers = itertools.count()
        self._lanes: dict[str, queue.SimpleQueue[tuple[Callable[[], Any], Promise] | None]] = {}
        self._spawned: dict[str, Promise] = {}  # each lane's last function
        self._done = Promise(self.waits, RECEIPT)
        self._done.keep()
        self.listener = Listener(ip, address, secret, tls, self.threads, self._receive)

    def empty(self, shape: Shape, dtype: DTypeLike, host: bool = False) -> Array:
        small = math.prod(shape) * np.dtype(dtype).itemsize < SMALL
        return np.empty(shape, dtype) if small else self._arena.empty(shape, dtype)

    def post(self, x: Array, to: int, space: str, header: bytes, priority: float) -> Handle:
        if on_gpu(x):
            raise TypeError('Arrays on a GPU need a run with device="gpu".')
        fields = [space, header, x.dtype.str, x.size]
        if x.nbytes < SMALL:
            self._link(to).send(Frame([_DATA, *fields], x.tobytes()), priority)
            return self._done
        promise = Promise(self.waits, RECEIPT, to)
        domain = self.contacts[to].domain
        if domain is None or domain != self.contacts[self.address].domain:
            self._link(to).send(Frame([_DATA, *fields], x.view("uint8").data, promise.keep), priority)
            return promise
        loan = next(self._loan_numbers)
        if place := self._arena.locate(x):
            self._loans[loan] = x, promise
        else:  # an ordinary array: lend a copy, and the caller has its own back at once
            copy = self._arena.empty(x.shape, x.dtype)
            copy[...] = x
            self._loans[loan], place, promise = (copy, None), self._arena.locate(copy), self._done
        self._link(to).send(Frame([_OFFSET, *fields, loan, place]), priority)
        return promise

    def take(self, space: str, source: int | None) -> Parcel:
        promise = Promise(self.waits, MESSAGE, source)
        with self._lock:
            self._mailbox.take(space, source, promise.keep)
        return promise.wait()

    def spawn(self, lane: str, function: Callable[[], Any]) -> Handle:
        promise = Promise(self.waits, LANE)
        with self._lock:
            self._check_running()
            if lane not in self._lanes:
                self._lanes[lane] = queue.SimpleQueue()
                self.threads.start("lane", self._run_lane, self._lanes[lane])
            self._lanes[lane].put((function, promise))
            self._spawned[lane] = promise
        return promise

    def time(self) -> float:
        return time.perf_counter() - self._origin

    def sleep(self, seconds: float) -> None:
        self.waits.sleep(seconds)

    def duration(self, cost: Cost) -> float:
        return cost.seconds

    def native_allreduce(
        self, x: Array, addresses: Sequence[int], space: str, meet: Callable[[], None]
    ) -> bool:
        ranks = [rank for address in addresses if (rank := self.contacts[address].mpi_rank) is not None]
        if not (ranks and MpiSums.can_sum(x)):
            return False
        with self._lock:
            mpi = self._mpi = self._mpi or MpiSums(self.waits)
        meet()
        if not mpi.has(space):
            mpi.create(space, ranks)
        mpi.allreduce(space, x)
        return True

    def begin(self) -> None:
        """Adopt rank 0's clock, by the quickest of a few round trips. All ranks then start together."""
        peers, trips = range(1, len(self.hosts)), range(5)
        if self.address == 0:
            for peer, _ in itertools.product(peers, trips):
                self.take("clock", peer)
                self.post(NOTHING, peer, "clock", msgpack.packb(time.perf_counter()), 0)
            self._origin = time.perf_counter()
            for peer in peers:
                self.post(NOTHING, peer, "clock", msgpack.packb(self._origin), 0)
            return
        estimates = []
        for _ in trips:
            asked = time.perf_counter()
            self.post(NOTHING, 0, "clock", b"", 0)
            theirs = msgpack.unpackb(self.take("clock", 0).header)
            answered = time.perf_counter()
            estimates.append((answered - asked, (asked + answered) / 2 - theirs))
        trip, offset = min(estimates)
        same_clock = abs(offset) <= trip / 2  # as on one machine, where the estimate would only add error
        self._origin = msgpack.unpackb(self.take("clock", 0).header) + (0 if same_clock else offset)

    def finish(self) -> None:
        while waiting := [promise for promise in self._spawned.copy().values() if not promise.done]:
            waiting[0].wait()

    def sent(self) -> dict[int, int]:
        """How many frames have been sent to each peer."""
        return {to: link.frames for to, link in self._links.copy().items()}

    def close(self) -> None:
        """Interrupt every wait, and end every helper thread."""
        with self._lock:
            self.waits.aborted.set()
            self._mailbox.clear()
        self.listener.close()
        for link in self._links.values():
            link.close()
        for lane in self._lanes.values():
            lane.put(None)

    def free(self) -> None:
        """Give the memory back, once the threads have ended."""
        self._arena.close()
        if self._mpi:
            self._mpi.close()
        self._mailbox.clear()
        self._loans.clear()
        self._peer_arenas.clear()
        self._lanes.clear()
        self._spawned.clear()
        self._links.clear()
        self.stores.clear()

    def _check_running(self) -> None:
        if self.waits.aborted.is_set():
            raise Aborted

    def _link(self, to: int) -> Outbound:
        self._check_running()
        if to not in self._links:
            with self._lock:
                self._check_running()
                if to not in self._links:
                    self._links[to] = Outbound(
                        place=(self.contacts[to].ip, self.contacts[to].port),
                        answer=partial(self.listener.answer, to),
                        tls=self._tls,
                        nearby=self.hosts[to] == self.hosts[self.address],
                        clock=self.time,
                        threads=self.threads,
                        broken=partial(self._lost, to),
                    )
        return self._links[to]

    def _lost(self, peer: int, error: OSError) -> None:
        reason = f"a broken connection to {name_of(peer, self.workers)} ({error})"
        self._fail(Failure(self.address, reason, secondary=True))

    def _run_lane(self, lane: "queue.SimpleQueue[tuple[Callable[[], Any], Promise] | None]") -> None:
        try:
            while task := lane.get():
                task[1].keep(task[0]())
                del task
        except Aborted:
            pass
        except BaseException as error:
            self._fail(Failure.of(self.address, error))

    def _receive(self, source: int, fields: list[Any], length: int, stream: BufferedIOBase) -> None:
        """Deal with one frame, on the thread that reads from `source`."""
        sent, kind, *fields = fields
        if kind == _RECEIPT:
            if promise := self._loans.pop(fields[0])[1]:
                promise.keep()
        else:
            space, header, dtype, size, *loan = fields
            dtype = np.dtype(dtype)
            if (
                dtype.kind not in "biufc"
                or size < 0
                or length != (size * dtype.itemsize if kind == _DATA else 0)
            ):
                raise ValueError("the frame does not describe its payload")
            if kind == _DATA:
                data = self._read(stream, size, dtype)
                parcel = Parcel(source, header, data, _nothing, (min(sent, now := self.time()), now))
            else:
                parcel = self._borrow(source, header, size, dtype, *loan)
            with self._lock:
                self._mailbox.put(space, parcel)
        self.received[source] += 1
        self.progress += 1

    def _read(self, stream: BufferedIOBase, size: int, dtype: np.dtype[Any]) -> Array:
        data = self.empty((size,), dtype, host=True)
        raw = data.view("uint8").data
        for start in range(0, len(raw), _SEGMENT):
            segment = raw[start : start + _SEGMENT]
            if stream.readinto(segment) < len(segment):
                raise ConnectionError("the peer hung up within a frame")
            self.progress += 1
        return data

    def _borrow(
        self, source: int, header: bytes, size: int, dtype: np.dtype[Any], loan: int, place: list[int]
    ) -> Parcel:
        if source not in self._peer_arenas:
            self._peer_arenas[source] = PeerArena(self.contacts[source].pid)
        try:
            data = self._peer_arenas[source].view(place[0], place[1], size, dtype)
        except OSError as error:
            self._lost(source, error)
            raise
        return Parcel(
            source, header, data, lambda: self._link(source).send(Frame([_RECEIPT, loan]), 1e9), None
        )


def _nothing() -> None:
    pass
