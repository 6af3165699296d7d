"""Every wait of a rank goes through here, so that it can be seen, and interrupted."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from labkit.errors import Aborted
from labkit.runtime.failure import Stall, place_of

_GLANCE = 0.05  # seconds between a blocked thread's looks at whether the run is over


class Waits:
    def __init__(self, address: int):
        self.aborted = threading.Event()
        self.blocked: dict[int, Promise] = {}  # by thread
        self._address = address

    def sleep(self, seconds: float) -> None:
        if self.aborted.wait(seconds):
            raise Aborted

    def stalls(self) -> dict[int, Stall]:
        """What each blocked thread is waiting for, and where."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle through this frame would keep every thread's arrays alive
        return {
            thread: Stall(self._address, promise.peer, promise.wants, place_of(frames[thread]))
            for thread, promise in self.blocked.copy().items()
            if thread in frames and not promise.done
        }


class Promise:
    """A `Handle` that one thread keeps and others wait on."""

    __slots__ = ("_gate", "_value", "_waits", "done", "peer", "wants")

    def __init__(self, waits: Waits, wants: str, peer: int | None = None):
        self.done = False
        self.wants = wants
        self.peer = peer
        self._waits = waits
        self._gate = threading.Lock()
        self._gate.acquire()

    def keep(self, value: Any = None) -> None:
        self._value = value
        self.done = True
        self._gate.release()

    def wait(self) -> Any:
        waits = self._waits
        if not self.done:
            thread = threading.get_ident()
            waits.blocked[thread] = self
            try:
                while not self._gate.acquire(timeout=_GLANCE):
                    if waits.aborted.is_set():
                        raise Aborted
                self._gate.release()  # for the next waiter
            finally:
                del waits.blocked[thread]
        if waits.aborted.is_set():
            raise Aborted
        return self._value


class Threads:
    """The helper threads of one rank, remembered so that they can all be joined."""

    def __init__(self, address: int):
        self._address = address
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def start(self, job: str, function: Callable[..., None], *args: Any) -> None:
        thread = threading.Thread(
            target=function, args=args, name=f"labkit-{self._address}-{job}", daemon=True
        )
        with self._lock:
            self._threads = [*self.alive(), thread]
            thread.start()

    def alive(self) -> list[threading.Thread]:
        return [thread for thread in self._threads if thread.is_alive()]
