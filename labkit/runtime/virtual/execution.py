"""A job on a virtual cluster, from the caller's side."""

import pickle
import queue
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from typing import IO, Any

from labkit.config.cluster import VirtualCluster
from labkit.config.plain import to_plain
from labkit.errors import RunError
from labkit.runtime.deadlock import deadlock
from labkit.runtime.events import Connected, Horizon, Placed, Recorded, Started
from labkit.runtime.execution import TICK, Execution, Ticks
from labkit.runtime.failure import Failure, blame
from labkit.runtime.helper_process import helper_command, helper_options
from labkit.runtime.job import Job
from labkit.runtime.virtual.hardware import hosts_of
from labkit.runtime.virtual.protocol import Deadlocked, Ending, Report, Returned

_LOG_SHOWN = 4000  # characters


class VirtualExecution(Execution):
    def __init__(self, job: Job, cluster: VirtualCluster):
        super().__init__()
        self._job = job
        self._cluster = cluster

    def _run(self) -> Ticks[list[Any]]:
        workers = self._job.deployment.workers
        names = [f"host{number}" for number in hosts_of(self._cluster, self._job.deployment)]
        hosts = {"worker": names[:workers], "server": names[workers:]}
        self._emit(Placed(hosts, processes={}, cluster=to_plain(self._cluster)))
        self._emit(Connected("virtual"))
        self._emit(Started())
        yield
        with tempfile.TemporaryFile() as log:
            process = _SimulationProcess(log)
            try:
                ending = yield from self._follow(process)
            finally:
                exit_code = process.kill()
            match ending:
                case Returned(results):
                    return [pickle.loads(result) for result in results]
                case Failure():
                    raise ending.error(workers)
                case Deadlocked(stalls, finished):
                    raise deadlock(stalls, finished, workers)
            log.seek(0)
            details = log.read().decode(errors="replace")[-_LOG_SHOWN:]
            raise RunError(f"The simulation's process died, with exit code {exit_code}.", traceback=details)

    def _follow(self, process: "_SimulationProcess") -> Ticks[Ending | None]:
        """Pass changes down and rows up, until the process says how the job ended. None if it dies."""
        deployment = self._job.deployment
        process.send((self._job, self._cluster))
        changes_sent = 0
        latest: Report | None = None
        last_progress = time.monotonic()
        while True:
            for change in self._changes[changes_sent:]:
                process.send(change)
                changes_sent += 1
            with suppress(queue.Empty):
                report = process.reports.get(timeout=TICK)
                if report is None:
                    return None
                self._emit(Recorded(report.batch))
                self._emit(Horizon(report.time))
                if report.ending:
                    return report.ending
                if latest is None or report.actions != latest.actions:
                    last_progress = time.monotonic()
                latest = report
            if latest and time.monotonic() - last_progress > deployment.timeout:
                what = f"has computed for timeout={deployment.timeout:g} real seconds without a call to Comm"
                raise blame(latest.running, deployment.workers, what)
            yield


class _SimulationProcess:
    """The caller's end of `simulation_process`."""

    def __init__(self, log: IO[bytes]):
        command = helper_command("labkit.runtime.virtual.simulation_process")
        self._process = subprocess.Popen(command, stderr=log, **helper_options())
        self.reports: queue.SimpleQueue[Report | None] = queue.SimpleQueue()  # None once it has ended
        threading.Thread(target=self._read_reports, name="labkit-reports", daemon=True).start()

    def send(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(OSError):  # a process that has ended says so through its output
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def kill(self) -> int:
        """Return its exit code."""
        assert self._process.stdin
        self._process.kill()
        exit_code = self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        return exit_code

    def _read_reports(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream, suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                self.reports.put(pickle.load(stream))
        self.reports.put(None)
