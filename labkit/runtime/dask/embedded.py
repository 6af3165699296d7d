"""The local cluster that is used when none is given: started once, grown as needed, and reused.

It lives in a helper process. Dask's workers re-import the main module of whoever starts them, which would
run a script with no `__main__` guard again; and a helper can clear up even after the caller is killed.
"""

import atexit
import os
import subprocess
import tempfile
import threading
from contextlib import suppress

import psutil
from distributed import Client

from labkit.config.deployment import Deployment
from labkit.errors import ConfigError, RunError
from labkit.runtime.dask.gpus import find_gpus
from labkit.runtime.helper_process import helper_command, helper_options
from labkit.transport.shared_memory import memory_domain

_WORKER_MEMORY = 100e6  # bytes, before any model or data


class EmbeddedCluster:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the cluster)
        self._size = 0
        self._lock = threading.Lock()
        command = [*helper_command("labkit.runtime.dask.embedded_process"), str(os.getpid())]
        self.process = subprocess.Popen(command, stderr=self._log, text=True, **helper_options())
        assert self.process.stdout
        address = self.process.stdout.readline().strip()
        if not address:
            self._log.seek(0)
            raise RunError("The local Dask cluster did not start.", traceback=self._log.read().decode())
        self.client = Client(address, set_as_default=False)
        atexit.register(self.close)

    def is_running(self) -> bool:
        return self.process.poll() is None and self.client.status == "running"

    def grow_to(self, size: int) -> None:
        with self._lock:
            if size > self._size:
                self._size = size
                print(size, file=self.process.stdin, flush=True)

    def close(self) -> None:
        atexit.unregister(self.close)
        with suppress(OSError):
            self.client.close(timeout=2)
        with suppress(OSError, subprocess.TimeoutExpired):
            self.process.communicate(timeout=5)
        self._log.close()


_current: EmbeddedCluster | None = None
_starting = threading.Lock()


def embedded() -> EmbeddedCluster:
    global _current
    with _starting:
        if _current and not _current.is_running():
            _current.close()
            _current = None
        _current = _current or EmbeddedCluster()
        return _current


def check_local(deployment: Deployment) -> None:
    """Refuse what this machine cannot do."""
    if deployment.transport == "shm" and memory_domain() is None:
        raise ConfigError('transport="shm" needs Linux, with /proc. Use "auto" or "tcp".')
    if deployment.transport == "mpi":
        raise ConfigError('transport="mpi" needs a cluster that dask-mpi has started; see docs/clusters.md.')
    if deployment.device == "gpu" or deployment.transport == "nccl":
        gpus = find_gpus()
        if not gpus.names:
            raise ConfigError(
                f"This run needs GPUs, and this machine has none that it can use ({gpus.trouble}). "
                'Use device="cpu" or a virtual cluster, or see docs/gpus.md.'
            )
    processes = deployment.workers + (0 if deployment.colocate is True else deployment.servers)
    most = int(psutil.virtual_memory().total / 2 / _WORKER_MEMORY)  # half is left for everything else
    if processes > most:
        raise ConfigError(
            f"workers and servers need {processes} processes, and this machine has memory for about {most}. "
            "Use fewer, or cluster=labkit.VirtualCluster()."
        )
