"""Carries a run from start to end, attempt by attempt, on a thread of the caller."""

import os
import socket
import threading
import traceback
from datetime import datetime
from typing import Any, NamedTuple

import psutil

from labkit import __version__
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.record.journal import Journal
from labkit.record.record import Record, RunInfo
from labkit.runs import exiting
from labkit.runs.attempts import Attempts
from labkit.runs.saver import Saver
from labkit.runtime import events
from labkit.runtime.awake import AwakeClock
from labkit.runtime.execution import Change, Execution
from labkit.runtime.output import show_output
from labkit.runtime.runtime import Runtime

_GRACE = 20.0  # seconds without a sign of life, after Stop, before the run is aborted; Slurm allows 30


def new_record(name: str, settings: Deployment, runtime: Runtime) -> Record:
    info = RunInfo(name, settings.to_json(), runtime.clock)
    info.created = datetime.now().astimezone().isoformat(timespec="seconds")
    info.labkit = __version__
    info.described = settings.described()
    info.owner = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }
    return Record(info)


class _Stopping(NamedTuple):
    """A run that has been asked to stop has had this many `spans` `since` this time."""

    spans: int
    since: float


class Driver:
    """It alone writes a live run's record. `after` is a run to stop first."""

    def __init__(
        self,
        attempts: Attempts,
        record: Record,
        runtime: Runtime,
        journal: Journal | None = None,
        after: "Driver | None" = None,
    ):
        self.ended = threading.Event()
        self.runtime = runtime
        self._attempts = attempts
        self._record = record
        self._clock = AwakeClock()
        self._has_started = False  # the present attempt
        self._aborting = False
        self._in_a_hurry = False
        self._stopping: _Stopping | None = None

        self._lock = threading.Lock()  # of the next two
        self._changes: list[Change] = []
        self._execution: Execution | None = None

        exiting.live.add(self)
        exiting.catch_sigterm()
        threading.Thread(target=self._drive, args=(journal, after), name="labkit-driver", daemon=True).start()

    def change(self, **change: Any) -> None:
        """Send this to every rank, with an `id` by which their reports of it are matched."""
        with self._lock:
            change["id"] = len(self._changes)
            self._changes.append(change)
            if self._execution:
                self._execution.send(change)

    def stop(self, in_a_hurry: bool = False) -> None:
        """Ask the ranks to end at a step on which all agree. In a hurry, it ignores a long `timeout`."""
        self._in_a_hurry |= in_a_hurry
        if self._stopping is None:
            self._stopping = _Stopping(spans=-1, since=0.0)
            self.change(stop=True)

    def abort(self) -> None:
        """End the ranks at once, wherever they are."""
        self._aborting = True

    def _drive(self, journal: Journal | None, after: "Driver | None") -> None:
        info = self._record.info
        saver = Saver(self._record, journal) if journal else None
        status = "failed"
        try:
            if after:
                after.stop()
                after.ended.wait()
            status = self._make_attempts()
        except RunError as failure:
            info.error = failure.to_json()
        except BaseException as failure:
            error = RunError(f"The run failed with {failure!r}.", traceback=traceback.format_exc())
            info.error = error.to_json()
        finally:
            self.runtime.close()
            self._record.end()
            if saver:
                saver.close(status=status)
            # A `Run` keeps its driver, which should not keep the dataset and the cluster in memory.
            del self._attempts, self.runtime
            info.status = status
            exiting.live.discard(self)
            self.ended.set()

    def _make_attempts(self) -> str:
        """Return the run's last status, or raise its error."""
        info = self._record.info
        status = None
        try:
            while not (status or self._should_abort()):
                status = self._attempt()
                if not status:
                    info.note = "regrouping"
        finally:
            if not status:
                info.note = ""
                self._attempts.cut_off()
        if not status and info.weights_step >= 0:
            info.note = f"cut off, with its weights from before step {info.weights_step}"
        return status or "stopped"

    def _attempt(self) -> str | None:
        """The run's last status; or None if this attempt was aborted, or calls for another."""
        try:
            results = self._execute()
        except RunError as error:
            self._attempts.failed(error)
            return None
        finally:
            self._has_started = False
        return None if results is None else self._attempts.returned(results)

    def _execute(self) -> list[Any] | None:
        """Return the workers' results, or None if it was aborted."""
        execution = self.runtime.start(job := self._attempts.next_job(list(self._changes)))
        grace = max(job.deployment.timeout_or(_GRACE), _GRACE)
        made = {change["id"] for change in self._record.info.changes}
        with self._lock:
            self._execution = execution
            for change in self._changes:  # those that came before it started
                if change["id"] not in made:
                    execution.send(change)
        try:
            while not self._should_abort(grace):
                for event in execution.poll():
                    if isinstance(event, events.Finished):
                        return event.results
                    self._write(event)
                self._attempts.check()
                for reply in self._attempts.replies():
                    execution.send(reply)
            return None
        finally:
            with self._lock:
                self._execution = None
            for event in execution.stop():
                self._write(event)

    def _write(self, event: events.Event) -> None:
        info = self._record.info
        match event:
            case events.Waiting(note):
                info.note = note
            case events.Placed(hosts, processes, cluster):
                info.hosts = _updated(info.hosts, hosts)
                info.processes = _updated(info.processes, processes)
                info.cluster = cluster
                info.note = ""
            case events.Connected(transport):
                info.transport = transport
            case events.Started():
                self._has_started = True
                info.note = ""
                info.status = "running"
            case events.Recorded(batch):
                self._record.add(batch)
                show_output(batch.output)
            case events.Horizon(moment):
                self._record.horizon = moment
        self._attempts.note(event)

    def _should_abort(self, grace: float = _GRACE) -> bool:
        """After `stop`, a run is aborted if it has not started, or shows no sign of getting to its end."""
        if self._aborting:
            return True
        if self._stopping is None:
            return False
        spans, now = self._record.count("spans"), self._clock.now()
        if spans != self._stopping.spans:
            self._stopping = _Stopping(spans, since=now)
        silence = now - self._stopping.since
        will_answer = self._has_started and self._attempts.can_stop
        return not will_answer or silence > (_GRACE if self._in_a_hurry else grace)


def _updated(old: dict[str, list[str]], new: dict[str, list[str]]) -> dict[str, list[str]]:
    """By role and rank. Ranks that a smaller group lacks stay, as the timeline has their rows."""
    return {role: entries + old.get(role, [])[len(entries) :] for role, entries in new.items()}
