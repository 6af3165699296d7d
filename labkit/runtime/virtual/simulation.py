"""One job on a virtual cluster, in this process."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.record.events import Recorder
from labkit.runtime.failure import Failure, Stall, place_of
from labkit.runtime.job import Job, run_rank
from labkit.runtime.virtual.endpoint import VirtualEndpoint
from labkit.runtime.virtual.simulator import Simulator
from labkit.runtime.virtual.topology import Topology


class Simulation:
    """Call `advance` until it returns False. Then look at `failure`, `stalls()` and `results`."""

    def __init__(self, job: Job, cluster: VirtualCluster):
        self.deployment = job.deployment
        self.cluster = cluster
        self.simulator = Simulator()
        self.topology = Topology(self.simulator, cluster, job.deployment)
        self.recorder = Recorder()
        self.results: dict[int, Any] = {}  # by address, of the ranks that have returned
        self.failure: Failure | None = None
        self._data = job.data and pickle.loads(job.data)
        self.endpoints = [VirtualEndpoint(self, address) for address in range(len(self.topology.hosts))]
        for endpoint in self.endpoints:
            self.start(endpoint.address, partial(self._run_rank, endpoint, job))

    def advance(self) -> bool:
        return self.failure is None and self.simulator.advance()

    def start(self, address: int, function: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                function()
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.failure = self.failure or Failure.of(address, error)

        self.simulator.start(guarded, address)

    def stalls(self) -> list[Stall]:
        """The lanes that are blocked. Once nothing more can happen, any at all mean a deadlock."""
        blocked = self.simulator.blocked.items()
        return [Stall(wait.address, wait.peer, wait.wants, place_of(lane.gr_frame)) for lane, wait in blocked]

    def _run_rank(self, endpoint: VirtualEndpoint, job: Job) -> None:
        self.results[endpoint.address] = run_rank(endpoint, job.deployment, job.program, self._data)
