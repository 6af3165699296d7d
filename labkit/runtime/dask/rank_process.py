"""A run's part in one Dask worker's process: its ranks, and the lease that keeps them alive.

Dask never stops a running task, not even when its client is gone. So the ranks are ended from here: when the
caller releases them, or when it has stopped asking for reports.
"""

import contextvars
import gc
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from threadpoolctl import threadpool_limits

from labkit.config.deployment import Deployment
from labkit.record.checkpoint import Label, Piece
from labkit.record.events import Recorder
from labkit.runtime.dask.gpu_recovery import GpuRecovery
from labkit.runtime.dask.protocol import Report, ReserveRequest
from labkit.runtime.dask.rank import Rank
from labkit.runtime.dask.usage import UsageMeter
from labkit.runtime.execution import Change
from labkit.runtime.failure import Failure
from labkit.runtime.interim_weights import InterimWeights
from labkit.runtime.output import capture_output
from labkit.runtime.surroundings import adopted
from labkit.transport.options import Contact, Options, Tls

_LEASE_POLL = 1.0  # seconds
_TIME_TO_LEAVE = 0.5  # seconds for a rank to notice that the run is over, before it is interrupted
_TIME_TO_GIVE_UP = 5.0  # seconds more, before a rank that cannot be interrupted costs its process
_LEAVING_POLL = 0.005  # seconds
_SWITCH_INTERVAL = 0.0005  # seconds; at Python's default, a busy lane keeps the others waiting for 5 ms


class RankProcess:
    """At most one worker, and any servers that share its Dask worker.

    It calls `on_news` when there is something that should not wait for the next report; `on_stopped`
    if the ranks have left state to rescue; and `on_cleared` once the Dask worker is free for another run.
    """

    def __init__(
        self,
        request: ReserveRequest,
        tls: Tls | None,
        recovery: GpuRecovery,
        on_news: Callable[[], None],
        on_stopped: Callable[[], None],
        on_cleared: Callable[[], None],
    ):
        self.run_id = request.run_id
        self.program = b""
        self.briefing: bytes | None = None
        self._request = request
        self._on_gpu = request.gpu is not None
        self._recovery = recovery
        self._on_news = on_news
        self._on_stopped = on_stopped
        self._on_cleared = on_cleared
        self._recorder = Recorder()
        self._meter = UsageMeter(request.gpu.bus_id if request.gpu else None)
        self._failure: Failure | None = None
        self._progress = 0  # as of the last report
        self._was_active = False
        self._interim_weights = InterimWeights()
        self._rescue = True  # unless the caller has no use for what the ranks hold
        self._held: dict[Label, Piece] = {}  # once they have stopped
        # Counted and not timed, so that the lease stands still while this process does.
        self._unrenewed_polls = 0
        self._released = threading.Event()
        self._may_run = threading.Lock()  # taken for good by the task, or by clearing up if that comes first
        self._outside_task = threading.Event()
        self._outside_task.set()
        self._ranks = [self._new_rank(request, address, tls) for address in request.addresses]
        threading.Thread(target=self._hold_lease, name="labkit-lease", daemon=True).start()

    def ports(self) -> dict[int, int]:
        return {rank.address: rank.transport.port for rank in self._ranks}

    def run(
        self,
        deployment: Deployment,
        contacts: Sequence[Contact],
        data: Any,
        blas_threads: int,
    ) -> bytes | None:
        """The body of the Dask task. If Dask runs the task again, it does nothing."""
        if not self._may_run.acquire(blocking=False):
            return None
        self._outside_task.clear()
        usual_interval = sys.getswitchinterval()
        try:
            sys.setswitchinterval(_SWITCH_INTERVAL)
            for rank in self._ranks:
                rank.transport.set_contacts(contacts)
            first, *servers = self._ranks
            first.context.briefing = self.briefing and pickle.loads(self.briefing)
            program, self.program, self.briefing = self.program, b"", None
            with threadpool_limits(blas_threads), self._callers_surroundings():
                for server in servers:
                    server.transport.threads.start(
                        "server", self._run_rank, server, deployment, program, None
                    )
                # Dask reuses this thread, and the rank's context variables must not outlive the run.
                return contextvars.Context().run(self._run_rank, first, deployment, program, data)
        finally:
            sys.setswitchinterval(usual_interval)
            self._outside_task.set()

    def renew_lease(self) -> None:
        self._unrenewed_polls = 0

    def pass_on(self, changes: list[Change]) -> None:
        for rank in self._ranks:
            rank.context.changes.extend(changes)

    def report(self) -> Report:
        first = self._ranks[0]
        begun = first.begun
        now = first.context.clock.time() if begun else 0.0
        # These are read before the rows, so that the report has all the rows that led up to them.
        failure = self._failure
        finished = {rank.address for rank in self._ranks if rank.finished}
        if begun:
            for row in self._meter.sample(now, [rank.context for rank in self._ranks]):
                self._recorder.add(row)
        self._interim_weights.offer(first.context)
        batch = self._recorder.drain()

        progress = sum(rank.transport.endpoint.progress for rank in self._ranks)
        has_rows = any(table != "usage" for table in batch.tables)
        active = has_rows or bool(batch.notices) or progress != self._progress
        states = {
            rank.address: rank.state(rank.address in finished, with_stalls=not active) for rank in self._ranks
        }
        has_gone_quiet = self._was_active and not active
        if has_gone_quiet and not self._released.is_set():
            for rank in self._ranks:
                if rank.address not in finished:
                    rank.transport.endpoint.ping_peers()
        self._progress = progress
        self._was_active = active
        libraries_used = first.transport.endpoint.libraries_used.copy()
        return Report(batch, now, active, states, failure, libraries_used, list(self._held))

    def release(self, rescue: bool) -> None:
        self._rescue = rescue
        self._released.set()

    def hand_over(self, labels: list[Label]) -> list[Piece]:
        held, self._held = self._held, {}
        return [held[label] for label in labels]

    def _callers_surroundings(self) -> AbstractContextManager[None]:
        if self._request.surroundings is None:
            capture_output()
            return nullcontext()
        return adopted(self._request.surroundings)

    def _new_rank(self, request: ReserveRequest, address: int, tls: Tls | None) -> Rank:
        options = Options(
            address=address,
            workers=request.workers,
            hosts=request.hosts,
            ip=request.ip,
            secret=request.secret,
            shares_memory=request.shares_memory,
            tls=tls,
        )
        gpu = request.gpu if address < request.workers else None
        rank = Rank(options, gpu, self._recorder, self._note_failure)
        if request.time is not None:
            rank.transport.clock.run_on_from(request.time)
        rank.context.expect(request.faults)
        rank.context.report_now = self._on_news
        rank.context.on_fault = lambda fault: self._on_news()  # the caller kills, once it has our last rows
        return rank

    def _run_rank(self, rank: Rank, deployment: Deployment, program: bytes, data: Any) -> bytes | None:
        result = rank.run(deployment, program, data)
        if rank.finished:
            self._on_news()
        return result

    def _note_failure(self, failure: Failure) -> None:
        """Keep the first, unless a later one is a cause and that was only a consequence."""
        if self._released.is_set():
            return
        if self._failure is None or (self._failure.secondary and not failure.secondary):
            self._failure = failure
            self._on_news()

    def _hold_lease(self) -> None:
        """Wait out the run, then clear up. The Dask worker is free again only once every thread has ended."""
        while not self._released.wait(_LEASE_POLL):
            self._unrenewed_polls += 1
            if self._unrenewed_polls * _LEASE_POLL > self._request.lease:
                self.release(rescue=True)
        self._may_run.acquire(blocking=False)
        if self._on_gpu:
            with self._recovery.deadline(self._on_cleared):
                self._end_ranks()
                self._recovery.give_back_gpu(self._ranks[0].transport)
        else:
            self._end_ranks()
        self._on_cleared()
        gc.collect()  # a model in a reference cycle would keep its shared memory mapped

    def _end_ranks(self) -> None:
        for rank in self._ranks:
            rank.transport.close()
        if not self._wait_for_ranks(_TIME_TO_LEAVE):
            for rank in self._ranks:
                rank.interrupt()
            self._wait_for_ranks(_TIME_TO_LEAVE)
        if self._rescue:
            self._collect_state()

        # Nothing can interrupt a call into C, such as a sleep or a read from a dead file server.
        why = "a rank of a run that has ended cannot be interrupted"
        give_up = threading.Timer(_TIME_TO_GIVE_UP, self._recovery.restart_if_possible, [why])
        give_up.daemon = True
        if not self._on_gpu:  # which has a deadline of its own
            give_up.start()
        self._outside_task.wait()
        for rank in self._ranks:
            rank.free()
        give_up.cancel()

    def _wait_for_ranks(self, seconds: float) -> bool:
        """Whether all have left their functions within this time."""
        deadline = time.monotonic() + seconds
        while any(rank.is_running for rank in self._ranks):
            if time.monotonic() > deadline:
                return False
            time.sleep(_LEAVING_POLL)
        return True

    def _collect_state(self) -> None:
        self._held = {piece.label: piece for rank in self._ranks for piece in rank.context.keeper.hand_over()}
        self._on_stopped()
