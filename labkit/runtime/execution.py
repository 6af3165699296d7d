"""One attempt at running a job."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Any, TypeVar

from labkit.runtime.events import Event, Finished

Change = dict[str, Any]  # plain data, which every rank gets from `comm.control()`
TICK = 0.1  # seconds for which an execution may block before it lets its caller run

_Result = TypeVar("_Result")
Ticks = Generator[None, None, _Result]  # a long task, which yields at least once a tick and returns a result


class Execution(ABC):
    """One thread calls `poll` until it gives `Finished` or raises, and then, or sooner, calls `stop`.

    An execution has no thread of its own: it starts, and gets on, only within `poll`. A job is run again
    by starting another.
    """

    def __init__(self) -> None:
        self._changes: list[Change] = []  # all that have been sent
        self._events: list[Event] = []  # those that the caller has yet to get
        self._ticks = self._run()

    def send(self, change: Change) -> None:
        """Pass a change to every rank, now or once it has started. Any thread may call this."""
        self._changes.append(change)

    def poll(self) -> list[Event]:
        """Wait a moment, and return what has happened. If the run has failed, it raises `RunError`."""
        try:
            next(self._ticks)
        except StopIteration as end:
            self._emit(Finished(end.value))
        return self._take_events()

    def stop(self) -> list[Event]:
        """End the ranks wherever they are, and return the last events, such as the rows before a failure."""
        self._ticks.close()
        return self._take_events()

    @abstractmethod
    def _run(self) -> Ticks[list[Any]]:
        """Run the job and return the workers' results. However it ends, it must leave nothing running."""

    def _emit(self, event: Event) -> None:
        self._events.append(event)

    def _take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events
