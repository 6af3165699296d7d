"""Timed work: the one place that records spans, slows stragglers and charges the virtual clock."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from labkit.comm.endpoint import Endpoint, Span
from labkit.device import Cost

_FREE = Cost()


@dataclass(slots=True)
class Lane:
    """One line of execution within a rank. Threads and greenlets each see their own."""

    name: str = "main"
    step: int = -1
    work: "Work | None" = None


_lane: ContextVar[Lane] = ContextVar("lane")


def enter_lane(name: str, step: int = -1) -> Lane:
    _lane.set(lane := Lane(name, step))
    return lane


def current_lane() -> Lane:
    return _lane.get(None) or enter_lane("main")


class Work:
    """A phase of a rank's work, as a context manager.

    Work that starts inside other work interrupts it, so a lane's spans never overlap and their
    lengths can simply be added up.
    """

    __slots__ = ("_charged", "_cost", "_details", "_endpoint", "_lane", "_outer", "_start", "phase")

    def __init__(self, endpoint: Endpoint, phase: str, cost: Cost | None, nbytes: int, key: str, peer: int):
        self.phase = phase
        self._endpoint = endpoint
        self._cost = cost or _FREE
        self._details = (nbytes, key, peer)

    def __enter__(self) -> Self:
        lane = self._lane = current_lane()
        self._outer, lane.work = lane.work, self
        if self._outer:
            self._outer._pause(_FREE)
        self._start = self._endpoint.mark()
        if slowdown := self._endpoint.slowdowns.get(self.phase):
            self._delay_once_a_step(slowdown[0])
        self._charged = self._endpoint.time()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._pause(self._cost)
        self._lane.work = self._outer
        if self._outer:
            self._outer._start, self._outer._charged = self._endpoint.mark(), self._endpoint.time()

    def charge(self, cost: Cost) -> None:
        """Say what was done since the last charge. If that was quicker than it should be, wait the rest."""
        endpoint = self._endpoint
        _, factor = endpoint.slowdowns.get(self.phase, (0.0, 1.0))
        if factor > 1:
            endpoint.synchronize()
        elapsed = endpoint.time() - self._charged
        due = factor * (elapsed if cost is _FREE else max(elapsed, endpoint.duration(cost)))
        if due > elapsed:
            endpoint.sleep(due - elapsed)
        self._charged = endpoint.time()

    def _delay_once_a_step(self, delay: float) -> None:
        step, occasion = self._lane.step, (self.phase, self._details[2])
        if step < 0 or self._endpoint.delayed.get(occasion) != step:
            self._endpoint.delayed[occasion] = step
            self._endpoint.sleep(delay)

    def _pause(self, cost: Cost) -> None:
        self.charge(cost)
        span = Span(self._lane.name, self._lane.step, self.phase, *self._details)
        self._endpoint.record_span(span, self._start, self._endpoint.mark())
