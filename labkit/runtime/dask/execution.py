"""A job on a Dask cluster, from the caller's side."""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from labkit.errors import RunError
from labkit.runtime.dask.autoscaling import demanding
from labkit.runtime.dask.embedded import embedded
from labkit.runtime.dask.history import History
from labkit.runtime.dask.placement import dask_workers_needed
from labkit.runtime.dask.reservation import Reserver, ticket_for
from labkit.runtime.dask.rpc import Rpc, connected
from labkit.runtime.dask.supervisor import Supervisor
from labkit.runtime.events import Waiting
from labkit.runtime.execution import Execution, Ticks
from labkit.runtime.job import Job

_TICKET_TIME = 1  # seconds


class DaskExecution(Execution):
    """`cluster` is as for `DaskRuntime`."""

    def __init__(self, job: Job, cluster: Any, history: History):
        super().__init__()
        self._job = job
        self._cluster = cluster
        self._history = history

    def _run(self) -> Ticks[list[Any]]:
        if self._cluster is None:
            self._emit(Waiting("starting the local Dask cluster"))
            yield  # so that the note shows while it starts
            local = embedded()
            return (yield from self._run_on(Rpc(local.client), grow=local.grow_to))
        with connected(self._cluster) as client:
            rpc = Rpc(client)
            with demanding(rpc, dask_workers_needed(self._job.deployment, can_grow=False)):
                return (yield from self._run_on(rpc, grow=None))

    def _run_on(self, rpc: Rpc, grow: Callable[[int], None] | None) -> Ticks[list[Any]]:
        reservation = yield from Reserver(rpc, self._job, grow, self._history, self._emit).reserve()
        supervisor = Supervisor(rpc, reservation, self._history, self._changes, self._emit)
        try:
            return (yield from supervisor.run())
        except RunError as error:
            if self._job.may_restart and error.rank is not None and not grow:
                # Or a run in the queue would take the survivors as soon as they are free.
                futures.wait([ticket_for(rpc, self._job, self._history).renew()], _TICKET_TIME)
            raise
        finally:
            supervisor.end()
