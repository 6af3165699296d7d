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
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from labkit.comm.endpoint import Endpoint, Handle, Parcel, name_of
from labkit.device import Array, Cost, Phantom, Shape, on_gpu
from labkit.errors import Aborted
from labkit.record.events import Recorder
from labkit.runtime.dask.arena import Arena, PeerArena
from labkit.runtime.dask.clock import common_origin
from labkit.runtime.dask.intake import Intake, read_into
from labkit.runtime.dask.links import SMALL, Frame, Listener, Outbound, Tls
from labkit.runtime.dask.mpi import MpiSums
from labkit.runtime.dask.room import Rooms
from labkit.runtime.dask.waits import Promise, Threads, Waits
from labkit.runtime.failure import LANE, RECEIPT, Failure

_DATA, _OFFSET, _RECEIPT, _PROBE = range(4)  # the kinds of frame


@dataclass(frozen=True)
class Contact:
    """How to reach a rank."""

    ip: str
    port: int
    pid: int
    domain: str | None  # ranks with the same one use shared memory
    mpi_rank: int | None  # if MPI is to make the sums
    nccl: bool  # if NCCL is to join the GPUs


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
        self.carriers: set[str] = set()  # the libraries that have moved bytes for this rank
        self._fail = fail
        self._tls = tls
        self._mpi: MpiSums | None = None
        self._origin = time.perf_counter()
        self.arena = Arena(shared)
        self._peer_arenas: dict[int, PeerArena] = {}
        self._rooms = Rooms(self)
        self._links: dict[int, Outbound] = {}
        self.intake = Intake(self.waits, self._note_progress)
        self._lock = threading.Lock()  # of making links and lanes
        self._loans: dict[int, tuple[Array, Promise | None]] = {}
        self._loan_numbers = itertools.count()
        self._lanes: dict[str, queue.SimpleQueue[tuple[Callable[[], Any], Promise] | None]] = {}
        self._spawned: dict[str, Promise] = {}  # each lane's last function
        self._done = Promise(self.waits, RECEIPT)
        self._done.keep()
        self.listener = Listener(ip, address, secret, tls, self.threads, self._receive)

    def empty(self, shape: Shape, dtype: DTypeLike, host: bool = False) -> Array:
        small = math.prod(shape) * np.dtype(dtype).itemsize < SMALL
        return np.empty(shape, dtype) if small else self.arena.empty(shape, dtype)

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
        if place := self.arena.locate(x):
            self._loans[loan] = x, promise
        else:  # an ordinary array: lend a copy, and the caller has its own back at once
            copy = self.arena.empty(x.shape, x.dtype)
            copy[...] = x
            self._loans[loan], place, promise = (copy, None), self.arena.locate(copy), self._done
        self._link(to).send(Frame([_OFFSET, *fields, loan, place]), priority)
        return promise

    def take(self, space: str, source: int | None, at_once: bool = False) -> Parcel:
        return self.intake.take(space, source, at_once)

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
        self, x: Array, addresses: Sequence[int], space: str, call: str, meet: Callable[[], None]
    ) -> bool:
        if self.contacts[self.address].mpi_rank is None:
            return self._rooms.allreduce(x, addresses, space, call, meet)
        if not MpiSums.can_sum(x):
            return False
        ranks = [rank for address in addresses if (rank := self.contacts[address].mpi_rank) is not None]
        with self._lock:
            mpi = self._mpi = self._mpi or MpiSums(self.waits)
        meet()
        if not mpi.has(space):
            mpi.create(space, ranks)
        mpi.allreduce(space, x)
        self.carriers.add("mpi")
        return True

    def peer_view(self, peer: int, place: Sequence[int], size: int, dtype: DTypeLike) -> Array:
        """An array in a peer's arena."""
        if peer not in self._peer_arenas:
            self._peer_arenas[peer] = PeerArena(self.contacts[peer].pid)
        try:
            return self._peer_arenas[peer].view(place[0], place[1], size, dtype)
        except OSError as error:
            self.lose(peer, error)

    def lose(self, peer: int, error: OSError) -> NoReturn:
        """Leave it to the caller's side to find out what became of the peer."""
        self._lost(peer, error)
        raise Aborted from error

    def echo(self, reason: str) -> NoReturn:
        """Fail in a way that is reported only if no other rank turns out to have failed first."""
        self._fail(Failure(self.address, reason, secondary=True))
        raise Aborted

    def is_lending(self) -> bool:
        """Whether peers may yet hear from this rank, even if it has returned."""
        return False

    def begin(self) -> None:
        self._origin = common_origin(self)

    def finish(self) -> None:
        while waiting := [promise for promise in self._spawned.copy().values() if not promise.done]:
            waiting[0].wait()
        self._rooms.part()

    def probe_links(self) -> None:
        """Send an empty frame down each. If a host is cut off, the counts then show all its links broken."""
        for link in self._links.copy().values():
            link.send(Frame([_PROBE]), 0)

    def sent(self) -> dict[int, int]:
        """How many frames have been sent to each peer."""
        return {to: link.frames for to, link in self._links.copy().items()}

    def close(self) -> None:
        """Interrupt every wait, and end every helper thread."""
        with self._lock:
            self.waits.aborted.set()
        self.intake.clear()
        self.listener.close()
        for link in self._links.values():
            link.close()
        for lane in self._lanes.values():
            lane.put(None)

    def free(self) -> None:
        """Give the memory back, once the threads have ended."""
        self.arena.close()
        self._rooms.close()
        if self._mpi:
            self._mpi.close()
        self.intake.clear()
        self._loans.clear()
        self._peer_arenas.clear()
        self._lanes.clear()
        self._spawned.clear()
        self._links.clear()
        self.resources.clear()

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
        elif kind != _PROBE:
            space, header, dtype, size, *loan = fields
            dtype = np.dtype(dtype)
            if (
                dtype.kind not in "biufc"
                or size < 0
                or length != (size * dtype.itemsize if kind == _DATA else 0)
            ):
                raise ValueError("the frame does not describe its payload")
            if kind == _DATA:
                self._read(space, Parcel(source, header, Phantom(size, dtype), _nothing, None), sent, stream)
            else:
                self.intake.put(space, self._borrow(source, header, size, dtype, *loan))
        self.received[source] += 1
        self.progress += kind != _PROBE

    def _read(self, space: str, parcel: Parcel, sent: float, stream: BufferedIOBase) -> None:
        """Take a payload off the wire: straight to a receiver that is ready for it, else to a buffer."""
        if not self.intake.pass_on(space, parcel, stream):
            parcel.data = self.empty(parcel.data.shape, parcel.data.dtype, host=True)
            read_into(stream, parcel.data, False, self._note_progress)
            parcel.wire = min(sent, now := self.time()), now
            self.intake.put(space, parcel)

    def _note_progress(self) -> None:
        self.progress += 1

    def _borrow(
        self, source: int, header: bytes, size: int, dtype: np.dtype[Any], loan: int, place: list[int]
    ) -> Parcel:
        data = self.peer_view(source, place, size, dtype)
        data.flags.writeable = False
        return Parcel(
            source, header, data, lambda: self._link(source).send(Frame([_RECEIPT, loan]), 1e9), None
        )


def _nothing() -> None:
    pass
