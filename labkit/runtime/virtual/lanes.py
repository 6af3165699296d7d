"""A rank's `Lanes` in a simulation."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from labkit.comm.endpoint import Handle
from labkit.comm.lanes import Lanes
from labkit.runtime.virtual.simulator import Simulator, VirtualFuture
from labkit.transport.waits import LANE


class GreenletLanes(Lanes):
    """A lane has a greenlet only while it has functions to run. `start(function)` makes one."""

    on_greenlet = True

    def __init__(self, simulator: Simulator, address: int, start: Callable[[Callable[[], None]], None]):
        self._simulator = simulator
        self._address = address
        self._start = start
        self._queues: dict[str, deque[tuple[Callable[[], Any], VirtualFuture]]] = {}

    def spawn(self, lane: str, function: Callable[[], Any]) -> Handle:
        future = VirtualFuture(self._simulator, self._address, LANE)
        if lane not in self._queues:
            self._queues[lane] = deque()
            self._start(partial(self._run, lane))
        self._queues[lane].append((function, future))
        return future

    def _run(self, lane: str) -> None:
        tasks = self._queues[lane]
        while tasks:
            function, future = tasks.popleft()
            future.set_result(function())
        del self._queues[lane]
