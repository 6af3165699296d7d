"""Runs a job on a virtual cluster, from the caller's side."""

import dataclasses
import pickle
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from typing import IO, Any

from labkit.config.cluster import VirtualCluster
from labkit.config.plain import to_plain
from labkit.errors import RunError
from labkit.record.record import Record
from labkit.runtime.failure import blame, deadlock
from labkit.runtime.helper import helper_command, helper_options
from labkit.runtime.job import Execution, Job
from labkit.runtime.virtual.hardware import hosts_of


def execute(job: Job, record: Record, cluster: VirtualCluster) -> Execution:
    workers, info = job.deployment.workers, record.info
    hosts = [f"host{number}" for number in hosts_of(cluster, job.deployment)]
    info.hosts = {"worker": hosts[:workers], "server": hosts[workers:]}
    info.transport, info.cluster, info.status = "virtual", to_plain(cluster), "running"
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            helper_command("labkit.runtime.virtual.child"), stderr=log, **helper_options()
        )
        try:
            ending = yield from _follow(child, job, record, cluster)
        finally:
            child.kill()
            child.wait()
            with suppress(OSError):
                child.stdin.close()  # type: ignore[union-attr]
        match ending:
            case "finished", results:
                return [pickle.loads(result) for result in results]
            case "failed", failure:
                raise failure.error(workers)
            case "deadlocked", stalls, finished:
                raise deadlock(stalls, finished, workers)
        log.seek(0)
        details = log.read().decode(errors="replace")[-4000:]
        raise RunError(
            f"The simulation's process died, with exit code {child.returncode}.", traceback=details
        )


def _follow(
    child: "subprocess.Popen[bytes]", job: Job, record: Record, cluster: VirtualCluster
) -> Generator[None, None, Any]:
    """Pass changes down and rows up, until the child says how the job ended, or dies."""
    reports: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read, args=(child.stdout, reports), name="labkit-reports", daemon=True).start()
    _write(child, (dataclasses.replace(job, changes=[]), cluster))
    told, actions, running, progressed = 0, -1, 0, time.monotonic()
    while True:
        for change in job.changes[told:]:
            _write(child, change)
            told += 1
        with suppress(queue.Empty):
            if (report := reports.get(timeout=0.1)) is None:
                return None
            batch, record.horizon, count, running, ending = report
            record.add(batch)
            if batch.output:
                sys.stdout.write(batch.output)
            if ending:
                return ending
            if count != actions:
                actions, progressed = count, time.monotonic()
        if actions >= 0 and time.monotonic() - progressed > job.deployment.timeout:
            what = f"has computed for timeout={job.deployment.timeout:g} real seconds without a call to Comm"
            raise blame(running, job.deployment.workers, what)
        yield


def _write(child: "subprocess.Popen[bytes]", message: Any) -> None:
    assert child.stdin
    with suppress(OSError):  # a child that has ended says so through its output
        pickle.dump(message, child.stdin)
        child.stdin.flush()


def _read(stream: IO[bytes], reports: "queue.SimpleQueue[Any]") -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            reports.put(pickle.load(stream))
    reports.put(None)
