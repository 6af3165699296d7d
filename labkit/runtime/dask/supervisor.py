"""Runs a job on Dask, from the caller's side: start the ranks, gather their reports, and fail together."""

import pickle
import sys
import time
from collections import defaultdict
from collections.abc import Generator, Iterator
from concurrent import futures
from contextlib import contextmanager, nullcontext
from typing import Any

from distributed import Client

from labkit.comm.endpoint import name_of
from labkit.errors import RunError
from labkit.record.record import Record
from labkit.runtime.dask import desk
from labkit.runtime.dask.calls import TICK, Calls, succeeded
from labkit.runtime.dask.demand import demanding
from labkit.runtime.dask.embedded import embedded
from labkit.runtime.dask.placement import Placement, dask_workers_needed, release, reserve
from labkit.runtime.dask.seat import RankState, Report
from labkit.runtime.failure import Failure, blame, deadlock
from labkit.runtime.job import Execution, Job

_ECHO_TIME = 3.0  # seconds to look for the cause behind a broken connection
_CONNECT_TIME = 10  # seconds
_CARRIERS = ("tcp", "mpi", "nccl", "tls")  # as a transport's name lists them


def execute(job: Job, record: Record, cluster: Any) -> Execution:
    """`cluster` is a Dask client, a cluster object, a scheduler's address, or None for the embedded one."""
    grow = None
    if cluster is None:
        record.info.note = "starting the local Dask cluster"
        local = embedded()
        cluster, grow = local.client, local.grow_to
    with connected(cluster) as client:
        calls = Calls(client)
        with nullcontext() if grow else demanding(calls, dask_workers_needed(job.deployment, growing=False)):
            placement = yield from reserve(calls, job, record, grow)
            supervisor = _Supervisor(calls, job, record, placement)
            try:
                return (yield from supervisor.run())
            finally:
                supervisor.end()


@contextmanager
def connected(cluster: Any) -> Iterator[Client]:
    """The user's own client, or one that lasts as long as it is needed."""
    if isinstance(cluster, Client):
        yield cluster
        return
    try:
        client = Client(cluster, set_as_default=False, timeout=_CONNECT_TIME)
    except (OSError, ValueError) as error:
        raise RunError(f"No Dask scheduler answers at {cluster} ({error}).") from None
    try:
        yield client
    finally:
        client.close()


class _Supervisor:
    def __init__(self, calls: Calls, job: Job, record: Record, placement: Placement):
        self._calls = calls
        self._job = job
        self._record = record
        self._placement = placement
        self._workers = job.deployment.workers
        self._began = time.monotonic()
        self._nudged = dict.fromkeys(placement.seats, 0)  # for how many of the changes
        self._tasks: dict[str, Any] = {}
        self._asked: dict[str, futures.Future[Report | None]] = {}
        self._told = dict.fromkeys(placement.seats, 0)  # how many of the changes each seat has been sent
        self._heard = dict.fromkeys(placement.seats, time.monotonic())
        self._clocks = dict.fromkeys(placement.seats, 0.0)
        self._states: dict[int, RankState] = {}
        self._last_activity = time.monotonic()
        self._members = calls.members()
        self._members_asked = time.monotonic()
        self._echo: tuple[Failure, float] | None = None
        self._gone: set[str] = set()

    @property
    def _patience(self) -> float:
        """Seconds between reports. Each costs milliseconds of CPU, on the scheduler too, so they thin out."""
        return max(0.2 if time.monotonic() - self._began < 2 else 0.5, len(self._placement.seats) / 50)

    def run(self) -> Execution:
        job, placement = self._job, self._placement
        self._record.horizon = 0.0
        sending = [
            self._calls.on(name, desk.labkit_keep_data, job.data_token, job.data)
            for name in placement.lacking_data
        ]
        while futures.wait(sending, TICK).not_done:
            self._record.info.note = "sending the data"
            self._last_activity = time.monotonic()
            yield from self._watch()
        for name, call in zip(placement.lacking_data, sending, strict=True):
            if not succeeded(call):
                raise self._lost(name, f"could not be sent the data ({call.exception()!r})")
        # Bound here, the arguments are opaque to Dask, which would otherwise search them for its own keys.
        task = _Task(placement.run_id, job.deployment, job.program, placement.contacts, job.data_token)
        for number, name in enumerate(placement.seats):
            key = f"labkit-{placement.run_id}-{number}"
            self._tasks[name] = self._calls.client.submit(task, key=key, workers=[name], priority=1000)
        self._record.info.status, self._record.info.note = "running", ""
        while len(self._finished()) < len(placement.contacts):
            yield from self._watch()
        homes = self._record.info.processes["worker"]
        while not all(self._tasks[name].done() for name in homes):
            self._last_activity = time.monotonic()
            yield from self._watch(0.005)
        results = self._calls.client.gather([self._tasks[name] for name in homes])
        return [self._unpack(rank, result) for rank, result in enumerate(results)]

    def _unpack(self, rank: int, result: bytes) -> Any:
        try:
            return pickle.loads(result)
        except Exception as error:
            what = f"returned something that this process cannot load ({error!r})"
            raise blame(rank, self._workers, f"{what}. For an array on a GPU, return x.get()") from None

    def end(self) -> None:
        reachable = [name for name in self._placement.seats if name not in self._gone]
        for name in self._gone:  # one that was only frozen is then free as soon as it thaws
            self._calls.on(name, desk.labkit_release, self._placement.run_id, 0)
        last = release(self._calls, self._placement.run_id, reachable)
        for call in (*self._asked.values(), *last, self._members):
            if succeeded(call) and isinstance(call.result(), Report):
                self._take_rows(call.result())
            call.cancel()
        self._tasks.clear()  # which lets Dask forget them, even one pinned to a dead Dask worker

    def _watch(self, seconds: float = TICK) -> Generator[None, None, None]:
        """Keep a request for a report open on every seat, and raise if the answers show trouble."""
        for name, told in self._told.items():
            if name not in self._asked:
                changes = self._job.changes[told:]
                self._told[name] += len(changes)
                request = (self._placement.run_id, changes, self._patience)
                self._asked[name] = self._calls.on(name, desk.labkit_report, *request)
            elif (asked_for := len(self._job.changes)) > max(told, self._nudged[name]):
                self._nudged[name] = asked_for
                self._calls.on(name, desk.labkit_nudge, self._placement.run_id)
        futures.wait(self._asked.values(), seconds, futures.FIRST_COMPLETED)
        for name in [name for name, call in self._asked.items() if call.done()]:
            self._read(name, self._asked.pop(name))
        self._check_members()
        self._check_progress()
        yield

    def _read(self, name: str, call: futures.Future[Report | None]) -> None:
        if not succeeded(call):
            raise self._lost(name, f"was lost: its Dask worker at {name} died or cannot be reached")
        if (report := call.result()) is None:
            raise self._lost(name, "ended itself, because it had not heard from this process for too long")
        self._take_rows(report)
        now = self._heard[name] = time.monotonic()
        self._states |= report.ranks
        self._clocks[name] = report.time
        self._record.horizon = min(self._clocks.values())
        if report.active:
            self._last_activity = now
        if report.failure and not report.failure.secondary:
            raise report.failure.error(self._workers)
        if report.failure:
            self._echo = self._echo or (report.failure, now)
        if (task := self._tasks.get(name)) is not None and task.status in ("error", "cancelled"):
            raise blame(self._placement.seats[name][0], self._workers, f"lost its Dask task ({task.status})")

    def _take_rows(self, report: Report) -> None:
        self._record.add(report.batch)
        first, *others = self._record.info.transport.split("+")  # a library is named once it has been used
        self._record.info.transport = "+".join(
            [first, *sorted({*others, *report.carriers}, key=_CARRIERS.index)]
        )
        if report.batch.output:
            sys.stdout.write(report.batch.output)

    def _check_members(self) -> None:
        """A call to a dead Dask worker can hang for a while, but the scheduler knows at once."""
        if self._calls.client.status != "running":
            raise self._scheduler_lost()
        if not self._members.done() or time.monotonic() - self._members_asked < 0.5:
            return
        if not succeeded(self._members):
            raise self._scheduler_lost()
        for name in self._placement.seats:
            if name not in self._members.result():
                raise self._lost(name, f"was lost: its Dask worker at {name} died or left the cluster")
        self._members, self._members_asked = self._calls.members(), time.monotonic()

    def _check_progress(self) -> None:
        now, timeout = time.monotonic(), self._job.deployment.timeout
        for name, heard in self._heard.items():
            if now - heard > timeout + self._patience:
                raise self._lost(
                    name, f"has been silent for timeout={timeout:g} s, on the Dask worker at {name}"
                )
        if self._echo and now - self._echo[1] > _ECHO_TIME:
            raise self._cut_off() or self._echo[0].error(self._workers)
        states, finished = self._states, self._finished()
        stalls = [stall for state in states.values() for stall in state.stalls]
        for stall in stalls:  # a rank that has returned, and whose every frame is in, will send no more
            if stall.peer in finished and not states[stall.peer].lending:
                sent = states[stall.peer].sent.get(stall.address, 0)
                if sent == states[stall.address].received.get(stall.peer, 0):
                    raise deadlock(stalls, finished, self._workers)
        if now - self._last_activity <= timeout + self._patience:
            return
        if any(state.waiting for address, state in states.items() if address < self._workers):
            for address, state in sorted(states.items()):
                if not (state.waiting or state.finished):
                    what = f"has made no progress for timeout={timeout:g} s while others wait for it"
                    raise blame(address, self._workers, what)
            raise self._cut_off() or deadlock(stalls, finished, self._workers)

    def _finished(self) -> set[int]:
        return {address for address, state in self._states.items() if state.finished}

    def _scheduler_lost(self) -> RunError:
        self._gone |= set(self._placement.seats)
        return RunError("The connection to the Dask scheduler was lost. The ranks will end by themselves.")

    def _cut_off(self) -> RunError | None:
        """Frames that were sent and never arrived point to the rank at which the most such links meet."""
        states, ends = self._states, defaultdict(set)
        for source, state in states.items():
            for to, frames in state.sent.items():
                if frames > states[to].received.get(source, 0):
                    ends[source].add(to)
                    ends[to].add(source)
        if not ends:
            return None
        # Of a lone link's two ends, blame the worker: a server that was cut off would have lost more.
        address = max(ends, key=lambda each: (len(ends[each]), each < self._workers, each))
        peers = ", ".join(name_of(peer, self._workers) for peer in sorted(ends[address]))
        return blame(address, self._workers, f"is cut off: messages between it and {peers} do not arrive")

    def _lost(self, name: str, what: str) -> RunError:
        """It may be the scheduler, through which every call goes, that is gone."""
        futures.wait([members := self._calls.members()], 2)
        if not succeeded(members):
            members.cancel()
            return self._scheduler_lost()
        self._gone.add(name)
        return blame(self._placement.seats[name][0], self._workers, what)


class _Task:
    def __init__(self, *arguments: Any):
        self._arguments = arguments

    def __call__(self) -> bytes | None:
        return desk.take_seat(*self._arguments)
