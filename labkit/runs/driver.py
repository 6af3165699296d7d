"""Carries one job from start to end on a thread of the caller, and keeps its record saved."""

import atexit
import math
import os
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import psutil

from labkit import __version__
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.record.journal import Journal
from labkit.record.record import Record, RunInfo
from labkit.runtime import events
from labkit.runtime.execution import Change, Execution
from labkit.runtime.job import Job
from labkit.runtime.runtime import Runtime

_SAVE_EVERY = 5.0  # seconds
_CHECKPOINT_GAP = 0.2  # seconds; of checkpoints that come faster, only the latest is written
_GRACE = 5.0  # seconds without a sign of life, after Stop, before the run is aborted

_live: set["Driver"] = set()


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
    """It alone writes a live run's record.

    `conclude` takes the workers' results, and returns the run's last status. `after` is a run to stop first.
    """

    def __init__(
        self,
        job: Job,
        record: Record,
        runtime: Runtime,
        conclude: Callable[[list[Any]], str],
        journal: Journal | None = None,
        after: "Driver | None" = None,
    ):
        self.ended = threading.Event()
        self._job = job
        self._record = record
        self._runtime = runtime
        self._conclude = conclude
        self._journal = journal
        self._last_saved = -math.inf
        self._aborting = False
        self._stopping: _Stopping | None = None
        self._lock = threading.Lock()  # of the next two
        self._changes: list[Change] = []
        self._execution: Execution | None = None
        _live.add(self)
        threading.Thread(target=self._drive, args=(after,), name="labkit-driver", daemon=True).start()

    def change(self, **change: Any) -> None:
        """Send this to every rank, with an `id` by which their reports of it are matched."""
        with self._lock:
            change["id"] = len(self._changes)
            self._changes.append(change)
            if self._execution:
                self._execution.send(change)

    def stop(self) -> None:
        """Ask the ranks to end at a step on which they all agree."""
        if self._stopping is None:
            self._stopping = _Stopping(spans=-1, since=time.monotonic())
            self.change(stop=True)

    def abort(self) -> None:
        """End the ranks at once, wherever they are."""
        self._aborting = True

    def _drive(self, after: "Driver | None") -> None:
        info = self._record.info
        status = "failed"
        error = None
        note = ""
        try:
            if after:
                after.stop()
                after.ended.wait()
            results = self._execute(self._job)
            status = "stopped" if results is None else self._conclude(results)
            if results is None and info.status == "running":
                note = "aborted within a step, so it has no final weights"
        except RunError as failure:
            error = failure.to_json()
        except BaseException as failure:
            error = RunError(f"The run failed with {failure!r}.", traceback=traceback.format_exc()).to_json()
        finally:
            info.error = error
            info.note = note
            self._record.end()
            self._save(status=status)
            # A `Run` keeps its driver, which should not keep the dataset and the cluster in memory.
            del self._job, self._runtime
            info.status = status
            _live.discard(self)
            self.ended.set()

    def _execute(self, job: Job) -> list[Any] | None:
        """Make one attempt at `job`. Return the workers' results, or None if it was aborted."""
        execution = self._runtime.start(job)
        with self._lock:
            self._execution = execution
            for change in self._changes:  # those that came before it started
                execution.send(change)
        try:
            while not self._should_abort():
                self._save_if_due()
                for event in execution.poll():
                    if isinstance(event, events.Finished):
                        return event.results
                    self._write(event)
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
                info.hosts = hosts
                info.processes = processes
                info.cluster = cluster
                info.note = ""
            case events.Connected(transport):
                info.transport = transport
            case events.Started():
                info.note = ""
                info.status = "running"
            case events.Recorded(batch):
                self._record.add(batch)
                if batch.output:
                    sys.stdout.write(batch.output)
            case events.Horizon(moment):
                self._record.horizon = moment

    def _should_abort(self) -> bool:
        """After `stop`, a run is aborted if it has not started, or shows no sign of getting to its end."""
        if self._aborting:
            return True
        if self._stopping is None:
            return False
        spans = self._record.count("spans")
        if spans != self._stopping.spans:
            self._stopping = _Stopping(spans, since=time.monotonic())
        return self._record.info.status == "queued" or time.monotonic() - self._stopping.since > _GRACE

    def _save_if_due(self) -> None:
        interval = _CHECKPOINT_GAP if self._record.unsaved else _SAVE_EVERY
        if time.monotonic() - self._last_saved > interval:
            self._save()

    def _save(self, **final: Any) -> None:
        if self._journal:
            try:
                self._journal.flush(**final)
            except Exception as error:  # whatever it is, the run must still be seen to end
                reason = error.strerror if isinstance(error, OSError) else repr(error)
                warnings.warn(
                    f"The run cannot be saved in {self._journal.folder} ({reason}). "
                    "It is still in memory: run.save(path) writes it elsewhere.",
                    stacklevel=1,
                )
        self._last_saved = time.monotonic()


def _stop_all() -> None:
    """When Python exits, runs that are still going are stopped and saved."""
    drivers = list(_live)
    for driver in drivers:
        driver.stop()
    for driver in drivers:
        driver.ended.wait(_GRACE)


# Unlike `atexit`, this runs before Dask and the embedded cluster shut down, whenever those were started.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)
