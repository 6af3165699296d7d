"""A run's place on one Dask worker: its ranks, their threads, and the lease that keeps them alive.

Dask never stops a running task, not even when its client is gone. So a seat ends itself: when it is
released, or when the caller has stopped asking for reports.
"""

import contextvars
import ctypes
import gc
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from labkit.config.deployment import Deployment
from labkit.errors import Aborted
from labkit.record.events import EventBatch, Recorder
from labkit.record.tables import UsageRow
from labkit.runtime.dask.endpoint import Contact, SocketEndpoint
from labkit.runtime.dask.links import Tls
from labkit.runtime.dask.recovery import Recovery
from labkit.runtime.dask.usage import Meter
from labkit.runtime.failure import Failure, Stall
from labkit.runtime.job import run_rank

LEASE = 20.0  # seconds
_SWITCH_INTERVAL = 0.0005  # seconds; at Python's default, a busy lane keeps the others waiting for 5 ms


@dataclass
class GpuBooking:
    bus_id: str
    number: int  # in the Dask worker's process
    unclaimed: bool  # it was chosen as one that no other run has
    timeout: float  # seconds, for each call to NCCL


@dataclass
class Booking:
    """What a run asks of one Dask worker."""

    run_id: str
    addresses: list[int]  # its worker, if it has one, comes first
    workers: int
    hosts: list[int]
    ip: str
    secret: bytes = field(repr=False)
    shared: bool
    gpu: GpuBooking | None  # its worker's


@dataclass
class RankState:
    finished: bool
    waiting: bool  # its main lane is blocked
    stalls: list[Stall]  # filled in only while nothing is happening
    sent: dict[int, int]
    received: dict[int, int]
    lending: bool  # as from `SocketEndpoint.is_lending`


@dataclass
class Report:
    batch: EventBatch
    time: float  # on the run's clock
    active: bool  # something has happened since the last report
    ranks: dict[int, RankState]
    failure: Failure | None
    carriers: set[str]  # the libraries that have moved bytes


def _endpoint(booking: Booking, address: int, *arguments: Any) -> SocketEndpoint:
    if booking.gpu is None or address >= booking.workers:
        return SocketEndpoint(address, *arguments)
    from labkit.runtime.dask.gpu.endpoint import GpuEndpoint  # which imports CuPy

    return GpuEndpoint(booking.gpu.number, booking.gpu.timeout, address, *arguments)


class Seat:
    def __init__(
        self,
        booking: Booking,
        tls: Tls | None,
        wake: Callable[[], object],
        vacate: Callable[[], object],
        recovery: Recovery,
    ):
        self.run_id = booking.run_id
        self.recorder = Recorder()
        self._wake = wake  # there is news that should not wait for the next report
        self._vacate = vacate
        self._recovery = recovery
        self._on_gpu = booking.gpu is not None
        self._failure: Failure | None = None
        self._mains: dict[int, int] = {}  # address -> the thread that is in its function
        self._finished: set[int] = set()
        self._progress = 0
        self._begun = self._was_active = False
        self._meter = Meter(None if booking.gpu is None else booking.gpu.bus_id)
        self._renewed = time.monotonic()
        self._released = threading.Event()
        self._once = threading.Lock()
        self._idle = threading.Event()
        self._idle.set()
        shared = (booking.workers, booking.hosts, self.recorder, booking.ip, booking.secret, booking.shared)
        self.endpoints = [
            _endpoint(booking, address, *shared, tls, self._fail) for address in booking.addresses
        ]
        threading.Thread(target=self._keep, name="labkit-lease", daemon=True).start()

    def run(
        self, deployment: Deployment, program: bytes, contacts: Sequence[Contact], data: Any, threads: int
    ) -> bytes | None:
        """The body of the Dask task. If Dask runs the task again, it does nothing."""
        if not self._once.acquire(blocking=False):
            return None
        self._idle.clear()
        interval = sys.getswitchinterval()
        try:
            sys.setswitchinterval(_SWITCH_INTERVAL)
            for endpoint in self.endpoints:
                endpoint.contacts = contacts
            first, *colocated = self.endpoints
            with threadpool_limits(threads):
                for endpoint in colocated:
                    endpoint.threads.start("server", self._run_rank, endpoint, deployment, program, None)
                return contextvars.Context().run(self._run_rank, first, deployment, program, data)
        finally:
            sys.setswitchinterval(interval)
            self._idle.set()

    def renew(self, changes: list[dict[str, Any]]) -> None:
        self._renewed = time.monotonic()
        for endpoint in self.endpoints:
            endpoint.changes.extend(changes)

    def report(self) -> Report:
        now = self.endpoints[0].time() if self._begun else 0.0
        failure, finished = self._failure, self._finished.copy()  # before the rows that led up to them
        if self._begun:
            usage = self._meter.sample()
            for each in self.endpoints:
                self.recorder.add(UsageRow(each.role, each.rank, now, *usage))
        batch = self.recorder.drain()
        progress = sum(endpoint.progress for endpoint in self.endpoints)
        active, self._progress = bool(batch.tables.keys() - {"usage"}) or progress != self._progress, progress
        ranks = {}
        for endpoint in self.endpoints:
            received = dict(endpoint.received)  # before the waits, which a frame counted here has ended
            stalls = {} if active else endpoint.waits.stalls()
            waiting = self._mains.get(endpoint.address) in stalls
            lending = endpoint.is_lending()  # before the count of frames, which a loan's end adds to
            state = RankState(
                endpoint.address in finished, waiting, [*stalls.values()], endpoint.sent(), received, lending
            )
            ranks[endpoint.address] = state
            if self._was_active and not (active or state.finished or self._released.is_set()):
                endpoint.probe_links()
        self._was_active = active
        return Report(batch, now, active, ranks, failure, self.endpoints[0].carriers.copy())

    def release(self) -> None:
        self._released.set()

    def _run_rank(self, endpoint: SocketEndpoint, deployment: Deployment, program: bytes, data: Any) -> Any:
        try:
            try:
                self._mains[endpoint.address] = threading.get_ident()
                endpoint.begin()
                self._begun = True
                result = run_rank(endpoint, deployment, program, data)
                endpoint.finish()
            finally:
                del self._mains[endpoint.address]
            packed = cloudpickle.dumps(result)
        except Aborted:
            return None
        except BaseException as error:
            self._fail(Failure.of(endpoint.address, error))
            return None
        self._finished.add(endpoint.address)
        self._wake()
        return packed

    def _fail(self, failure: Failure) -> None:
        if not self._released.is_set() and (
            self._failure is None or self._failure.secondary > failure.secondary
        ):
            self._failure = failure
            self._wake()

    def _keep(self) -> None:
        """Wait out the run, then clear up. The seat is free again only once every thread has ended."""
        while not self._released.wait(1) and time.monotonic() - self._renewed < LEASE:
            pass
        self._released.set()
        self._once.acquire(blocking=False)
        if self._on_gpu:
            with self._recovery.watching(self._vacate):
                self._end_ranks()
                self._give_back_gpu(self.endpoints[0])
        else:
            self._end_ranks()
        self._vacate()
        gc.collect()  # a model in a reference cycle would keep its slab mapped

    def _end_ranks(self) -> None:
        for endpoint in self.endpoints:
            endpoint.close()
        if not self._idle.wait(0.5):
            for thread in self._mains.copy().values():  # busy in code that makes no call to `Comm`
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Aborted))
        self._idle.wait()
        for endpoint in self.endpoints:
            while threads := endpoint.threads.alive():
                threads[0].join()
            endpoint.free()

    def _give_back_gpu(self, endpoint: Any) -> None:
        if endpoint.is_stuck():  # with no nanny the thread is left behind, and later runs get new ones
            self._recovery.restart_if_possible("a call to NCCL never returned")
        try:
            endpoint.give_back_gpu()
        except RuntimeError as error:
            self._recovery.give_up_gpu(f"its last run left CUDA with the error {error}")
