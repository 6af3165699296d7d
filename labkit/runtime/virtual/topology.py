"""The hosts of a virtual cluster, and the way that a message takes between two ranks.

Between hosts it takes up to three legs: from the GPU to the host's memory, over both hosts' network
cards, and on to the other GPU. Each leg carries one message of a pair of ranks at a time, the most
urgent first, while other pairs share its pipes.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.runtime.virtual.flows import Flows, Pipe
from labkit.runtime.virtual.hardware import Hardware
from labkit.runtime.virtual.simulator import Simulator


@dataclass(slots=True)
class _Transfer:
    nbytes: int
    turn: tuple[float, int]  # the lowest goes first
    deliver: Callable[[float], None]  # told when the transfer set off
    departed: float | None = None


class _Host:
    def __init__(self, hardware: Hardware, slowness: float):
        card = hardware.bandwidth / slowness
        self.network_out, self.network_in = Pipe(card), Pipe(card)
        self.from_gpus, self.to_gpus = Pipe(hardware.staging_bandwidth), Pipe(hardware.staging_bandwidth)
        self.bus = Pipe(hardware.bus_bandwidth)

    def pipe_within(self, from_gpu: bool, to_gpu: bool) -> Pipe:
        if from_gpu == to_gpu:
            return self.bus
        return self.from_gpus if from_gpu else self.to_gpus


class _Leg:
    """One stretch of the way between two ranks. It calls `then` with each transfer that has passed it."""

    def __init__(
        self,
        topology: "Topology",
        pipes: tuple[Pipe, ...],
        then: Callable[[_Transfer], None],
        wire_bytes: Callable[[int], float] = float,
        unfairness: float = 0,
    ):
        self._topology = topology
        self._pipes = pipes
        self._then = then
        self._wire_bytes = wire_bytes
        self._waiting: list[tuple[tuple[float, int], _Transfer]] = []
        self._unfairness = unfairness
        self._weight = 1.0
        self._busy = False

    def enter(self, transfer: _Transfer) -> None:
        if self._unfairness and not self._busy:  # a connection keeps its share until it next falls idle
            # As in TCP, one that finds the way taken starts behind. Two shares' logs differ by this much:
            gap = abs(self._topology.random.gauss(0, self._unfairness * math.sqrt(2)))
            self._weight = math.exp(-gap) if any(pipe.flows for pipe in self._pipes) else 1.0
        heapq.heappush(self._waiting, (transfer.turn, transfer))
        self._carry_next()

    def _carry_next(self) -> None:
        while self._waiting and not self._busy:
            _, transfer = heapq.heappop(self._waiting)
            if transfer.departed is None:
                transfer.departed = self._topology.simulator.now
            if nbytes := self._wire_bytes(transfer.nbytes):
                self._busy = True
                self._topology.flows.start(self._pipes, nbytes, partial(self._leave, transfer), self._weight)
            else:
                self._then(transfer)

    def _leave(self, transfer: _Transfer) -> None:
        self._busy = False
        self._then(transfer)
        self._carry_next()


class Topology:
    def __init__(
        self, simulator: Simulator, cluster: VirtualCluster, deployment: Deployment, hosts: list[int]
    ):
        self.simulator = simulator
        self.flows = Flows(simulator)
        self.hosts = hosts  # by address
        self.random = random.Random(deployment.seed)
        self._cluster = cluster
        self.hardware = Hardware(cluster)
        self._workers = deployment.workers
        self._machines = {host: _Host(self.hardware, cluster.slow_links.get(host, 1)) for host in self.hosts}
        self._slow_paths: dict[tuple[int, int], Pipe] = {}
        self._routes: dict[tuple[int, int], Callable[[_Transfer], None]] = {}
        self._free_at = [0.0] * len(self.hosts)  # when each rank will have issued its earlier messages
        self._order = itertools.count()

    def send(
        self, source: int, to: int, nbytes: int, priority: float, deliver: Callable[[float], None]
    ) -> None:
        if (source, to) not in self._routes:
            self._routes[source, to] = self._route(source, to)
        issued = max(self.simulator.now, self._free_at[source]) + self.hardware.message_cost
        self._free_at[source] = issued
        transfer = _Transfer(nbytes, (-priority, next(self._order)), deliver)
        self.simulator.at(issued, self._routes[source, to], transfer)

    def _route(self, source: int, to: int) -> Callable[[_Transfer], None]:
        """Chain the legs, from the last back to the first, and return the way in."""
        hardware = self.hardware
        here, there = self._machines[self.hosts[source]], self._machines[self.hosts[to]]
        from_gpu, to_gpu = (hardware.has_gpus and address < self._workers for address in (source, to))
        if source == to:
            return _deliver
        if here is there:
            pipe = here.pipe_within(from_gpu, to_gpu)
            return _Leg(self, (pipe,), _deliver, hardware.bus_bytes if pipe is here.bus else float).enter
        route: Callable[[_Transfer], None] = _deliver
        if to_gpu and not hardware.rdma:
            route = _Leg(self, (there.to_gpus,), route).enter
        pipes = (here.network_out, there.network_in, *self._slow_path(self.hosts[source], self.hosts[to]))
        delayed = partial(self._after_latency, route)
        route = _Leg(self, pipes, delayed, hardware.wire_bytes, self._cluster.unfairness).enter
        if from_gpu and not hardware.rdma:
            route = _Leg(self, (here.from_gpus,), route).enter
        return route

    def _slow_path(self, here: int, there: int) -> tuple[Pipe, ...]:
        slow = self._cluster.slow_links
        if factor := slow.get((here, there)) or slow.get((there, here)):
            return (self._slow_paths.setdefault((here, there), Pipe(self.hardware.bandwidth / factor)),)
        return ()

    def _after_latency(self, then: Callable[[_Transfer], None], transfer: _Transfer) -> None:
        self.simulator.at(self.simulator.now + self.hardware.latency, then, transfer)


def _deliver(transfer: _Transfer) -> None:
    transfer.deliver(float("inf") if transfer.departed is None else transfer.departed)
