"""The Dask runtime, as the caller sees it."""

import threading
from contextlib import suppress
from typing import Any

import psutil

from labkit.config.deployment import Deployment
from labkit.errors import ConfigError, RunError
from labkit.record.record import Record
from labkit.runtime.dask.embedded import check_local, embedded
from labkit.runtime.dask.execution import DaskExecution
from labkit.runtime.dask.history import History
from labkit.runtime.dask.rpc import connected
from labkit.runtime.execution import Execution
from labkit.runtime.job import Job
from labkit.runtime.runtime import Runtime

_FILE_TIME = 0.01  # seconds
_STORING_SPEED = 200e6  # bytes a second, through Dask to the caller's disk


class DaskRuntime(Runtime):
    """`cluster` is a Dask client, a cluster object, a scheduler's address, or None for the embedded one."""

    clock = "measured"
    times_flops = False

    def __init__(self, cluster: Any):
        self._cluster = cluster
        self._history = History()

    def check(self, deployment: Deployment) -> None:
        cluster = self._cluster
        if cluster is None:
            check_local(deployment)
            return
        is_client = hasattr(cluster, "submit")
        if not (is_client or hasattr(cluster, "scheduler_address") or isinstance(cluster, str)):
            raise ConfigError(
                f"cluster={cluster!r:.80} is not valid: it should be a Dask Client or cluster, a scheduler's "
                "address, or a labkit.VirtualCluster(...)."
            )
        if getattr(cluster, "status", None) == "closed":
            raise ConfigError("cluster is a Dask Client that has been closed; make a new one.")

    def uses_callers_memory(self, real_weights: bool) -> bool:
        return self._cluster is None

    def cores(self, latest: Record | None) -> int | None:
        if self._cluster is None:
            return psutil.cpu_count()
        return sum(latest.info.cluster.get("cores", {}).values()) if latest else None

    def capacity(self) -> int | None:
        if self._cluster is None:
            return None
        self.check(Deployment())
        with connected(self._cluster) as client:
            return len(client.nthreads())

    def seconds_to_store(self, nbytes: float) -> float:
        return _FILE_TIME + nbytes / _STORING_SPEED

    def warm_up(self, ranks: int) -> None:
        def start() -> None:
            with suppress(ConfigError, RunError):  # the launch will say so
                check_local(Deployment(workers=ranks))
                embedded().grow_to(ranks)

        if self._cluster is None:
            threading.Thread(target=start, name="labkit-warm-up", daemon=True).start()

    def start(self, job: Job) -> Execution:
        return DaskExecution(job, self._cluster, self._history)
