"""A rank's `Endpoint` in a simulation.

It is the strictest that the contract allows. A lent array is never copied: the receiver reads the sender's
own memory, and only then does the handle complete. So code that reuses a buffer too soon goes wrong here.
"""

import math
import random
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike

from labkit.comm.endpoint import Endpoint, Handle, Parcel
from labkit.comm.work import current_lane
from labkit.device import Array, Cost, Phantom, Shape
from labkit.runtime.failure import LANE, MESSAGE, RECEIPT
from labkit.runtime.mailbox import Mailbox
from labkit.runtime.virtual.simulator import Promise

if TYPE_CHECKING:
    from labkit.runtime.virtual.simulation import Simulation


class VirtualEndpoint(Endpoint):
    def __init__(self, simulation: "Simulation", address: int):
        deployment, cluster = simulation.deployment, simulation.cluster
        super().__init__(address, deployment.workers, simulation.topology.hosts, simulation.recorder)
        self.mailbox = Mailbox()
        self._simulation = simulation
        self._simulator = simulation.simulator
        self._lanes: dict[str, deque[tuple[Callable[[], Any], Promise]]] = {}
        self._hardware = simulation.topology.hardware
        self._slowness = cluster.slow_hosts.get(self.hosts[address], 1.0)
        self._spread = math.sqrt(math.log1p(cluster.jitter**2))  # of the normal beneath the log-normal
        self._luck = (-1, 1.0)  # a step, and how much jitter stretches it
        self._random = random.Random(f"{deployment.seed} {address}")

    def empty(self, shape: Shape, dtype: DTypeLike, host: bool = False) -> Array:
        return np.empty(shape, dtype)

    on_greenlet = True

    def placeholder(self, size: int, dtype: DTypeLike) -> Array:
        return Phantom(size, dtype)

    def post(self, x: Array, to: int, space: str, header: bytes, priority: float) -> Handle:
        simulator = self._simulator
        promise = Promise(simulator, self.address, RECEIPT, to)

        def deliver(departed: float) -> None:
            wire = (min(departed, simulator.now), simulator.now)
            self._simulation.endpoints[to].mailbox.put(
                space, Parcel(self.address, header, x, promise.keep, wire)
            )

        self._simulation.topology.send(self.address, to, x.nbytes, priority, deliver)
        return promise

    def take(self, space: str, source: int | None, at_once: bool = False) -> Parcel:
        promise = Promise(self._simulator, self.address, MESSAGE, source)
        self.mailbox.take(space, source, promise.keep)
        return promise.wait()

    def spawn(self, lane: str, function: Callable[[], Any]) -> Handle:
        promise = Promise(self._simulator, self.address, LANE)
        if lane not in self._lanes:
            self._lanes[lane] = deque()
            self._simulation.start(self.address, partial(self._run_lane, lane))
        self._lanes[lane].append((function, promise))
        return promise

    def time(self) -> float:
        return self._simulator.now

    def sleep(self, seconds: float) -> None:
        self._simulator.sleep(seconds)

    def duration(self, cost: Cost) -> float:
        hardware = self._hardware
        if self.role == "server":
            seconds = cost.bytes / hardware.server_bandwidth
        else:
            seconds = cost.flops / hardware.flops + cost.bytes / hardware.memory_bandwidth
            seconds += cost.kernels * hardware.launch_time
        return (cost.seconds + seconds) * self._slowness * self._jitter()

    def _jitter(self) -> float:
        """One draw a step. Fresh ones for every layer would only average out."""
        if self._spread and ((step := current_lane().step) < 0 or step > self._luck[0]):
            self._luck = step, self._random.lognormvariate(-(self._spread**2) / 2, self._spread)
        return self._luck[1]

    def _run_lane(self, lane: str) -> None:
        tasks = self._lanes[lane]
        while tasks:
            function, promise = tasks.popleft()
            promise.keep(function())
        del self._lanes[lane]
