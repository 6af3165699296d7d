"""Carries one job from start to end on a thread of the caller, and keeps its record saved."""

import atexit
import os
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from datetime import datetime
from typing import Any

import psutil

from labkit import __version__
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.record.journal import Journal
from labkit.record.record import Record, RunInfo
from labkit.runs.runtimes import runtime_for
from labkit.runtime.job import Execution, Job
from labkit.runtime.runtime import Runtime

_SAVE_EVERY = 5.0  # seconds
_CHECKPOINT_GAP = 0.2  # seconds; of checkpoints that come faster, only the latest is written
_GRACE = 5.0  # seconds without a sign of life, after Stop, before the run is aborted

_live: set["Driver"] = set()


def deployment_of(settings: Deployment) -> Deployment:
    """Just what a runtime needs, without the model and the data."""
    return Deployment(**{name: getattr(settings, name) for name in Deployment.model_fields})


def new_record(name: str, settings: Deployment, runtime: Runtime) -> Record:
    info = RunInfo(name, settings.to_json(), runtime.clock)
    info.created, info.labkit = datetime.now().astimezone().isoformat(timespec="seconds"), __version__
    info.described = settings.described()
    info.owner = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "started": psutil.Process().create_time(),
    }
    return Record(info)


class Driver:
    """`conclude` takes the workers' results, and returns the run's last status."""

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
        self._conclude = conclude
        self._journal = journal
        self._saved = -_SAVE_EVERY
        self._abort = False
        self._stopping: tuple[float, int] | None = None  # since when the run has had this many spans
        self._lock = threading.Lock()
        _live.add(self)
        threading.Thread(target=self._drive, args=(runtime, after), name="labkit-driver", daemon=True).start()

    def change(self, **change: Any) -> None:
        with self._lock:
            self._job.changes.append(change | {"id": len(self._job.changes)})

    def stop(self) -> None:
        """Ask the ranks to end at a consistent step."""
        if self._stopping is None:
            self._stopping = time.monotonic(), -1
            self.change(stop=True)

    def abort(self) -> None:
        self._abort = True

    def _drive(self, runtime: Runtime, after: "Driver | None") -> None:
        info, status, error, note = self._record.info, "failed", None, ""
        try:
            if after:
                after.stop()
                after.ended.wait()
            results = self._follow(runtime.execute(self._job, self._record))
            status = "stopped" if results is None else self._conclude(results)
            if results is None and info.status == "running":
                note = "aborted within a step, so it has no final weights"
        except RunError as failure:
            error = failure.to_json()
        except BaseException as failure:
            error = RunError(f"The run failed with {failure!r}.", traceback=traceback.format_exc()).to_json()
        finally:
            info.error, info.note = error, note
            self._record.end()
            self._save(status=status)
            self._job.data, self._job.program = None, b""
            info.status = status
            _live.discard(self)
            self.ended.set()

    def _follow(self, execution: Execution) -> list[Any] | None:
        """The workers' results, or None if the run was aborted."""
        try:
            while not self._should_abort():
                if time.monotonic() - self._saved > (
                    _CHECKPOINT_GAP if self._record.unsaved else _SAVE_EVERY
                ):
                    self._save()
                next(execution)
        except StopIteration as end:
            return end.value
        finally:
            execution.close()
        return None

    def _should_abort(self) -> bool:
        if self._abort or self._stopping is None:
            return self._abort
        if (spans := self._record.count("spans")) != self._stopping[1]:
            self._stopping = time.monotonic(), spans
        return self._record.info.status == "queued" or time.monotonic() - self._stopping[0] > _GRACE

    def _save(self, **final: Any) -> None:
        if self._journal:
            try:
                self._journal.flush(**final)
            except OSError as error:
                warnings.warn(
                    f"The run cannot be saved in {self._journal.folder} ({error.strerror}). "
                    "It is still in memory: run.save(path) writes it elsewhere.",
                    stacklevel=1,
                )
        self._saved = time.monotonic()


def count_dask_workers(cluster: Any) -> int:
    from labkit.runtime.dask.supervisor import connected

    runtime_for(cluster).check(Deployment())
    with connected(cluster) as client:
        return len(client.nthreads())


def _stop_all() -> None:
    """When Python exits, runs that are still going are stopped and saved."""
    drivers = list(_live)
    for driver in drivers:
        driver.stop()
    for driver in drivers:
        driver.ended.wait(_GRACE)


# Unlike `atexit`, this runs before Dask and the embedded cluster shut down, whenever those were started.
getattr(threading, "_register_atexit", atexit.register)(_stop_all)
