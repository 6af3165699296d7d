"""The virtual clock, and greenlets that take turns on it. Ties go to whoever asked first, so runs repeat."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet


class Simulator:
    def __init__(self) -> None:
        self.now = 0.0
        self.running = 0  # the address whose code is running, or ran last
        self.blocked: dict[greenlet, Promise] = {}
        self._hub = getcurrent()
        self._events: list[tuple[float, int, Callable[..., Any], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._due: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()  # at this very instant
        self._last: deque[Callable[[], None]] = deque()

    def at(self, time: float, action: Callable[..., Any], *args: Any) -> None:
        if time <= self.now:
            self._due.append((action, args))
        else:
            heapq.heappush(self._events, (time, next(self._order), action, args))

    def before_moving_on(self, action: Callable[[], None]) -> None:
        """Do `action` once all else at this instant is done."""
        self._last.append(action)

    def start(self, function: Callable[[], None], address: int) -> None:
        def lane() -> None:
            self.running = address
            function()

        self.at(self.now, greenlet(lane, parent=self._hub).switch)

    def sleep(self, seconds: float) -> None:
        self.at(self.now + seconds, getcurrent().switch)
        self._give_way()

    def block(self, promise: "Promise") -> None:
        self.blocked[getcurrent()] = promise
        self._give_way()
        del self.blocked[getcurrent()]

    def _give_way(self) -> None:
        address = self.running
        self._hub.switch()
        self.running = address

    def advance(self) -> bool:
        """Carry out one action. False means that nothing will ever happen again."""
        if self._due:
            action, args = self._due.popleft()
        elif self._last and not (self._events and self._events[0][0] <= self.now):
            action, args = self._last.popleft(), ()
        elif self._events:
            self.now, _, action, args = heapq.heappop(self._events)
        else:
            return False
        action(*args)
        return True


class Promise:
    """A `Handle` on the virtual clock."""

    __slots__ = ("_simulator", "_value", "_waiters", "address", "done", "peer", "wants")

    def __init__(self, simulator: Simulator, address: int, wants: str, peer: int | None = None):
        self.done = False
        self.address = address
        self.wants = wants
        self.peer = peer
        self._simulator = simulator
        self._waiters: list[greenlet] = []

    def keep(self, value: Any = None) -> None:
        self._value = value
        self.done = True
        for waiter in self._waiters:
            self._simulator.at(0, waiter.switch)

    def wait(self) -> Any:
        if not self.done:
            self._waiters.append(getcurrent())
            self._simulator.block(self)
        return self._value
