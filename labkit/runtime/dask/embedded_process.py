"""The helper process that holds the embedded cluster.

It prints the scheduler's address, and then reads lines, each a number of Dask workers to have. When its
input closes, as it does however the caller ends, it takes the whole cluster down with it.
"""

import os
import shutil
import sys
import tempfile
import threading
from contextlib import suppress
from typing import BinaryIO

import psutil

from labkit.runtime.helper_process import outlast_sigterm, take_pipes

_OPEN_FILES = 10240  # the most that every version of macOS grants


def main() -> None:
    from_caller, to_caller = take_pipes()
    outlast_sigterm(with_children=True)
    _allow_more_open_files()
    scratch = tempfile.mkdtemp(prefix="labkit-")
    callers_pid = int(sys.argv[1])
    threading.Thread(target=_follow_caller, args=(callers_pid, scratch), daemon=True).start()
    try:
        _serve(from_caller, to_caller, scratch)
    except Exception:
        sys.excepthook(*sys.exc_info())
    _end(scratch)


def _allow_more_open_files() -> None:
    """Each Dask worker takes a dozen files here, and macOS starts with a limit of 256. Workers inherit it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
        if soft != resource.RLIM_INFINITY and soft < wanted:
            with suppress(OSError, ValueError):  # a small cluster still fits
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _serve(from_caller: BinaryIO, to_caller: BinaryIO, scratch: str) -> None:
    import dask
    from distributed import LocalCluster

    dask.config.set(
        {
            # A fork server imports Dask once for all workers, but forking is safe only on Linux.
            "distributed.worker.multiprocessing-method": "forkserver" if sys.platform == "linux" else "spawn",
            # Else glibc hands a step's temporaries back to the system, and their pages fault in again.
            "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 128 << 20,
            "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
            # These wake up every few milliseconds, and would take the interpreter away from a rank.
            "distributed.worker.profile.enabled": False,
            "distributed.admin.tick.interval": "1s",
            "distributed.admin.tick.limit": "1h",
            # Else the scheduler would give up on every Dask worker after a laptop has slept.
            "distributed.scheduler.worker-ttl": None,
            "distributed.scheduler.reuse-broadcast-comm": True,
            # Else a killed Dask worker is given up for good after 15 s, and spawning one can take longer.
            "distributed.deploy.lost-worker-timeout": "1h",
        }
    )
    cluster = LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        memory_limit=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        dashboard=False,
        local_directory=scratch,
    )
    to_caller.write(f"{cluster.scheduler_address}\n".encode())
    to_caller.flush()
    for line in from_caller:
        cluster.scale(int(line))


def _follow_caller(pid: int, scratch: str) -> None:
    """A child that the caller forked holds our input open, so watch the caller itself too."""
    with suppress(psutil.Error):
        caller = psutil.Process(pid)
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            threading.Event().wait(0.5)
    _end(scratch)


def _end(scratch: str) -> None:
    """Nothing here needs a gentle end, and a Dask worker busy with a rank would not take one."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    shutil.rmtree(scratch, ignore_errors=True)
    sys.stderr.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
