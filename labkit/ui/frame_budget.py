"""Keeps the dashboard's work to a small share of a core. The ranks need the rest."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_CREDIT = 5  # seconds of unused ration that can be saved up


class FrameBudget:
    """Spaces a task out, to at least `seconds` apart and at most a `share` of a core."""

    def __init__(self, seconds: float, share: float):
        self._seconds, self._share = seconds, share
        self._next = self._paid_off = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def spending(self) -> Iterator[None]:
        began, cpu = time.monotonic(), time.thread_time()
        yield
        self._paid_off = max(self._paid_off, began - _CREDIT) + (time.thread_time() - cpu) / self._share
        # A dear turn is paid off over the next few, so that it makes no long pause.
        self._next = began + max(self._seconds, (self._paid_off - began) / 3)
