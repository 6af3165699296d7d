"""Starts a job's ranks on their Dask workers, gathers their reports, and ends them together."""

import pickle
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from labkit.errors import RunError
from labkit.runtime.awake import AwakeClock
from labkit.runtime.dask import handlers
from labkit.runtime.dask.history import History
from labkit.runtime.dask.polling import Poller
from labkit.runtime.dask.protocol import Report
from labkit.runtime.dask.rescue import rescue
from labkit.runtime.dask.reservation import Reservation, release
from labkit.runtime.dask.rpc import Call, Rpc, succeeded
from labkit.runtime.dask.watchdog import Watchdog
from labkit.runtime.events import Connected, Ended, Event, Horizon, Recorded, Rescued, Started, Waiting
from labkit.runtime.execution import TICK, Change, Ticks
from labkit.runtime.failure import blame

# Each report costs milliseconds of CPU, on the scheduler too. So only a run's first moments get many.
_EARLY = 2.0  # seconds
_EARLY_REPORT_INTERVAL = 0.2  # seconds
_MOST_REPORTS_A_SECOND = 50  # from all Dask workers together

_LISTING_INTERVAL = 0.5  # seconds between asking the scheduler which Dask workers it has
_SCHEDULER_TIME = 2  # seconds for the scheduler to show that it is still there
_LAST_ROWS_TIME = 5  # seconds for a report that is on its way when the run ends
_RESULT_POLL = 0.005  # seconds
_TASK_PRIORITY = 1000  # ahead of the cluster's other work, as the ranks wait for each other


class Supervisor:
    """Call `run`, and then, however that ends, `end`. `changes` is a list that grows during the run."""

    def __init__(
        self,
        rpc: Rpc,
        reservation: Reservation,
        history: History,
        changes: list[Change],
        emit: Callable[[Event], None],
    ):
        self._rpc = rpc
        self._job = reservation.rendezvous.job
        self._history = history
        self._reservation = reservation
        self._rendezvous = reservation.rendezvous
        self._run_id = reservation.rendezvous.run_id
        self._changes = changes
        self._emit = emit
        self._began = time.monotonic()
        self._clock = AwakeClock()
        self._watchdog = Watchdog(self._job.deployment, self._clock, self._job.may_restart)
        self._has_results = False
        self._libraries_used: set[str] = set()
        self._listing = rpc.list_workers()
        self._listing_asked = time.monotonic()
        # These are by Dask worker.
        self._pollers = {
            name: Poller(rpc, name, self._run_id, self._clock) for name in self._rendezvous.addresses_on
        }
        self._tasks: dict[str, Any] = {}
        self._unreachable: set[str] = set()

    def run(self) -> Ticks[list[Any]]:
        self._emit(self._rendezvous.placed())
        self._emit(Connected(self._rendezvous.transport_name(self._libraries_used)))
        self._emit(Horizon(self._history.time() or 0.0))
        yield from self._send_data()
        self._submit_tasks()
        self._emit(Started())
        while len(self._watchdog.finished()) < len(self._reservation.contacts):
            yield
            self._watch(TICK)
        results = yield from self._gather_results()
        self._has_results = True
        return results

    def end(self) -> None:
        ended_at = self._history.time() or 0.0
        self._history.lost |= self._unreachable
        for name in self._unreachable:  # one that was only frozen is then free as soon as it thaws
            self._rpc.on_worker(name, handlers.labkit_release, self._run_id, 0, False)
        reachable = [name for name in self._pollers if name not in self._unreachable]
        rescues = self._job.worth_rescuing is not None and not self._has_results
        releases = release(self._rpc, self._run_id, reachable, rescues)
        requests = [poller.request for poller in self._pollers.values() if poller.request]
        answering = {name: call for name, call in zip(reachable, releases, strict=True) if succeeded(call)}
        futures.wait(filter(None, (self._pollers[name].request for name in answering)), _LAST_ROWS_TIME)
        for call in [*requests, *releases]:
            if succeeded(call) and call.result():
                self._emit_rows(call.result())
            call.cancel()
        self._listing.cancel()
        self._tasks.clear()  # which lets Dask forget them, even one pinned to a dead Dask worker

        rescued = Rescued()
        if rescues:
            reports = {name: call.result() for name, call in answering.items() if call.result()}
            rescued = rescue(self._rpc, self._run_id, self._job, reports)
        self._emit(Ended(ended_at, rescued))

    def _send_data(self) -> Ticks[None]:
        job = self._job
        calls = {
            self._rpc.on_worker(name, handlers.labkit_keep_data, job.data_token, job.data): name
            for name in self._reservation.lacking_data
        }
        with_workers = set(self._rendezvous.workers_names)
        for name in self._pollers:  # a program may hold a whole model, which is too much for Dask's graph
            briefing = job.briefing if name in with_workers else None
            calls[self._rpc.on_worker(name, handlers.labkit_brief, self._run_id, job.program, briefing)] = (
                name
            )
        while futures.wait(calls, TICK).not_done:
            self._emit(Waiting("sending the data"))
            self._watchdog.note_activity()
            self._watch(TICK)
            yield
        for call, name in calls.items():
            if not succeeded(call):
                raise self._lost(name, f"could not be sent the data ({call.exception()!r})")

    def _submit_tasks(self) -> None:
        job = self._job
        task = _Task(self._run_id, job.deployment, self._reservation.contacts, job.data_token)
        for number, name in enumerate(self._pollers):
            key = f"labkit-{self._run_id}-{number}"
            self._tasks[name] = self._rpc.client.submit(
                task, key=key, workers=[name], priority=_TASK_PRIORITY
            )

    def _gather_results(self) -> Ticks[list[Any]]:
        tasks = [self._tasks[name] for name in self._rendezvous.workers_names]
        while not all(task.done() for task in tasks):
            yield
            self._watchdog.note_activity()
            self._watch(_RESULT_POLL)
        return [self._unpickle(rank, result) for rank, result in enumerate(self._rpc.client.gather(tasks))]

    def _unpickle(self, rank: int, result: bytes) -> Any:
        try:
            return pickle.loads(result)
        except Exception as error:
            what = f"returned something that this process cannot load ({error!r})"
            advice = "For an array on a GPU, return x.get()"
            raise blame(rank, self._job.deployment.workers, f"{what}. {advice}") from None

    def _watch(self, seconds: float) -> None:
        """Wait at most so long for a report, and raise `RunError` if there is trouble."""
        interval = self._report_interval()
        requests = [poller.keep_open(self._changes, interval) for poller in self._pollers.values()]
        futures.wait(requests, seconds, futures.FIRST_COMPLETED)
        for name, poller in self._pollers.items():
            if answer := poller.take_answer():
                self._read(name, answer)
        self._check_listing()
        self._check_silence(interval)
        self._watchdog.check(interval)

    def _report_interval(self) -> float:
        usual = (
            _EARLY_REPORT_INTERVAL if time.monotonic() - self._began < _EARLY else self._job.report_interval
        )
        return max(usual, len(self._pollers) / _MOST_REPORTS_A_SECOND)

    def _read(self, name: str, answer: Call) -> None:
        if not succeeded(answer):
            raise self._lost(name, f"was lost: its Dask worker at {name} died or cannot be reached")
        report = answer.result()
        if report is None:
            raise self._blame(name, "ended itself, because it had not heard from this process for too long")
        self._emit_rows(report)
        if report.time:
            self._history.note_time(report.time)
            self._pollers[name].reported_until = report.time
        if any(fault["kind"] == "kill" for fault in report.batch.faults):
            self._rpc.on_worker(name, handlers.labkit_die, self._run_id)
        self._emit(Horizon(min(poller.reported_until for poller in self._pollers.values())))
        self._watchdog.read(report)
        task = self._tasks.get(name)
        if task is not None and task.status in ("error", "cancelled"):
            raise self._blame(name, f"lost its Dask task ({task.status})")

    def _emit_rows(self, report: Report) -> None:
        self._emit(Recorded(report.batch))
        if report.libraries_used - self._libraries_used:
            self._libraries_used |= report.libraries_used
            self._emit(Connected(self._rendezvous.transport_name(self._libraries_used)))

    def _check_listing(self) -> None:
        """A call to a dead Dask worker can hang for a while, but the scheduler knows at once."""
        if self._rpc.client.status != "running":
            raise self._scheduler_lost()
        if not self._listing.done() or time.monotonic() - self._listing_asked < _LISTING_INTERVAL:
            return
        if not succeeded(self._listing):
            raise self._scheduler_lost()
        for name in self._pollers:
            if name not in self._listing.result():
                raise self._lost(name, f"was lost: its Dask worker at {name} died or left the cluster")
        self._listing = self._rpc.list_workers()
        self._listing_asked = time.monotonic()

    def _check_silence(self, report_interval: float) -> None:
        timeout = self._job.deployment.timeout
        for name, poller in self._pollers.items():
            if self._clock.now() - poller.last_heard > timeout + report_interval:
                raise self._lost(
                    name, f"has been silent for timeout={timeout:g} s, on the Dask worker at {name}"
                )

    def _lost(self, name: str, what: str) -> RunError:
        """It may be the scheduler, through which every call goes, that is gone."""
        listing = self._rpc.list_workers()
        futures.wait([listing], _SCHEDULER_TIME)
        if not succeeded(listing):
            listing.cancel()
            return self._scheduler_lost()
        self._unreachable |= {name} | (self._pollers.keys() - listing.result())
        return self._blame(name, what)

    def _scheduler_lost(self) -> RunError:
        self._unreachable.update(self._pollers)
        return RunError("The connection to the Dask scheduler was lost. The ranks will end by themselves.")

    def _blame(self, name: str, what: str) -> RunError:
        first_rank = self._rendezvous.addresses_on[name][0]
        error = blame(first_rank, self._job.deployment.workers, what, lost=True)
        error.last_seen = self._pollers[name].reported_until
        return error


class _Task:
    """Hides its arguments from Dask, which would otherwise search them for its own keys."""

    def __init__(self, *arguments: Any):
        self._arguments = arguments

    def __call__(self) -> bytes | None:
        return handlers.run_ranks(*self._arguments)
