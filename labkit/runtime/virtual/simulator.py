"""The virtual clock, and greenlets that take turns on it. Ties go to whoever asked first, so runs repeat."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet


class Simulator:
    def __init__(self, start: float = 0.0) -> None:
        self.now = start
        self.dead: set[int] = set()  # addresses whose lanes never run again
        self.lanes: dict[greenlet, None] = {}  # those that have yet to end
        self._alarm_time = math.inf
        self._alarm: Callable[[], None] = lambda: None
        self.running = 0  # the address whose code is running, or ran last
        self.blocked: dict[greenlet, VirtualFuture] = {}
        self._hub = getcurrent()  # the greenlet that calls `advance`, and that every lane gives way to
        # A heap of (time, order, action, arguments). Plain tuples, as a run has millions of them.
        self._events: list[tuple[float, int, Callable[..., Any], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._due: deque[tuple[Callable[..., Any], tuple[Any, ...]]] = deque()  # at this very instant
        self._last: deque[Callable[[], None]] = deque()  # at this instant too, but after all else

    def at(self, time: float, action: Callable[..., Any], *args: Any) -> None:
        """Schedule `action(*args)`. A time that has passed means now."""
        if time <= self.now:
            self._due.append((action, args))
        else:
            heapq.heappush(self._events, (time, next(self._order), action, args))

    def set_alarm(self, time: float, action: Callable[[], None]) -> None:
        """Like `at`, but it is dropped if nothing else is to happen after it. It replaces any other."""
        self._alarm_time = time
        self._alarm = action

    def before_moving_on(self, action: Callable[[], None]) -> None:
        """Do `action` once all else at this instant is done."""
        self._last.append(action)

    def start(self, function: Callable[[], None], address: int) -> None:
        def lane() -> None:
            self.running = address
            if address not in self.dead:
                function()
            del self.lanes[getcurrent()]

        new = greenlet(lane, parent=self._hub)
        self.lanes[new] = None
        self.at(self.now, new.switch)

    def sleep(self, seconds: float) -> None:
        self.at(self.now + seconds, getcurrent().switch)
        self._give_way()

    def block(self, future: "VirtualFuture") -> None:
        self.blocked[getcurrent()] = future
        self._give_way()
        del self.blocked[getcurrent()]

    def _give_way(self) -> None:
        address = self.running
        self._hub.switch()
        while address in self.dead:
            self._hub.switch()
        self.running = address

    def advance(self) -> bool:
        """Carry out one action. False means that nothing will ever happen again."""
        if self._due:
            action, args = self._due.popleft()
        elif self._last and not self._has_event_now():
            action, args = self._last.popleft(), ()
        elif not self._events:
            return False
        elif self._events[0][0] > self._alarm_time:
            self.now, action, args = self._alarm_time, self._alarm, ()
            self._alarm_time = math.inf
        else:
            self.now, _, action, args = heapq.heappop(self._events)
        action(*args)
        return True

    def _has_event_now(self) -> bool:
        if not self._events:
            return False
        time, _, _, _ = self._events[0]
        return time <= self.now


class VirtualFuture:
    """A `Handle` on the virtual clock."""

    __slots__ = ("_result", "_simulator", "_waiters", "address", "done", "peer", "wants")

    def __init__(self, simulator: Simulator, address: int, wants: str, peer: int | None = None):
        self.done = False
        self.address = address
        self.wants = wants
        self.peer = peer
        self._simulator = simulator
        self._waiters: list[greenlet] = []

    def set_result(self, result: Any = None) -> None:
        self._result = result
        self.done = True
        for waiter in self._waiters:
            self._simulator.at(self._simulator.now, waiter.switch)

    def wait(self) -> Any:
        if not self.done:
            self._waiters.append(getcurrent())
            self._simulator.block(self)
        return self._result
