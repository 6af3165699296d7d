"""One job on a virtual cluster, in this process."""

import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

from labkit.comm.addresses import role_and_rank
from labkit.comm.context import RankContext
from labkit.comm.timeline import Timeline
from labkit.config.cluster import VirtualCluster
from labkit.record.events import Recorder
from labkit.runtime.deadlock import Stall
from labkit.runtime.execution import Change
from labkit.runtime.failure import Failure
from labkit.runtime.frames import where_blocked
from labkit.runtime.job import Job
from labkit.runtime.program import run_program
from labkit.runtime.virtual.clock import Jitter, VirtualClock
from labkit.runtime.virtual.endpoint import VirtualEndpoint
from labkit.runtime.virtual.lanes import GreenletLanes
from labkit.runtime.virtual.simulator import Simulator
from labkit.runtime.virtual.topology import Topology
from labkit.transport.mailbox import Mailbox


class Simulation:
    """Call `advance` until it returns False. Then look at `failure`, `stalls()` and `results`."""

    def __init__(self, job: Job, cluster: VirtualCluster):
        self.deployment = job.deployment
        self.simulator = Simulator()
        self.recorder = Recorder()
        self.results: dict[int, Any] = {}  # by address, of the ranks that have returned
        self.failure: Failure | None = None
        self._cluster = cluster
        self._topology = Topology(self.simulator, cluster, job.deployment)
        addresses = range(len(self._topology.hosts))
        self._mailboxes = [Mailbox() for _ in addresses]
        self._contexts = [self._new_context(address) for address in addresses]
        data = pickle.loads(job.data) if job.data else None  # one copy for all workers
        for context in self._contexts:
            self._start_lane(context.address, partial(self._run_rank, context, job.program, data))

    def advance(self) -> bool:
        return self.failure is None and self.simulator.advance()

    def pass_on(self, change: Change) -> None:
        for context in self._contexts:
            context.changes.append(change)

    def stalls(self) -> list[Stall]:
        """The lanes that are blocked. Once nothing more can happen, any at all mean a deadlock."""
        return [
            Stall(future.address, future.peer, future.wants, where_blocked(lane.gr_frame))
            for lane, future in self.simulator.blocked.items()
        ]

    def _new_context(self, address: int) -> RankContext:
        topology, workers = self._topology, self.deployment.workers
        role, rank = role_and_rank(address, workers)
        slowness = self._cluster.slow_hosts.get(topology.hosts[address], 1.0)
        jitter = Jitter(self._cluster.jitter, seed=f"{self.deployment.seed} {address}")
        clock = VirtualClock(self.simulator, topology.hardware, role, slowness, jitter)
        return RankContext(
            endpoint=VirtualEndpoint(address, workers, topology, self._mailboxes),
            lanes=GreenletLanes(self.simulator, address, partial(self._start_lane, address)),
            timeline=Timeline(role, rank, clock, self.recorder),
        )

    def _start_lane(self, address: int, function: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                function()
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                self.failure = self.failure or Failure.of(address, error)

        self.simulator.start(guarded, address)

    def _run_rank(self, context: RankContext, program: bytes, data: Any) -> None:
        self.results[context.address] = run_program(context, self.deployment, program, data)
