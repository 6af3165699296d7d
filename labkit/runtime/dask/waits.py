"""Every wait of a rank goes through here, so that it can be seen, and interrupted."""

import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

from labkit.errors import Aborted
from labkit.runtime.failure import Stall, place_of

_GLANCE = 0.05  # seconds between a blocked thread's looks at whether the run is over


class Awaited(Protocol):
    """`wants` and `peer` say what it is, for the report of a deadlock."""

    @property
    def wants(self) -> str: ...
    @property
    def peer(self) -> int | None: ...
    @property
    def done(self) -> bool: ...

    def block(self, seconds: float) -> bool:
        """Sleep until it is done, for at most so long, and say whether it is."""


class Waits:
    def __init__(self, address: int):
        self.aborted = threading.Event()
        self.blocked: dict[int, Awaited] = {}  # by thread
        self._address = address

    def sleep(self, seconds: float) -> None:
        if self.aborted.wait(seconds):
            raise Aborted

    def until(self, awaited: Awaited, meanwhile: Callable[[], None] | None = None) -> None:
        """Block the calling thread. `meanwhile` is called at each glance."""
        thread = threading.get_ident()
        self.blocked[thread] = awaited
        try:
            while not awaited.block(_GLANCE):
                if self.aborted.is_set():
                    raise Aborted
                if meanwhile:
                    meanwhile()
        finally:
            self.blocked.pop(thread, None)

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
        if not self.done:
            self._waits.until(self)
        if self._waits.aborted.is_set():
            raise Aborted
        return self._value

    def block(self, seconds: float) -> bool:
        if opened := self._gate.acquire(timeout=seconds):
            self._gate.release()  # for the next waiter
        return opened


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
