"""Collectives from inside a module's passes, on either clock.

On the virtual clock a collective switches to another rank, on the same thread. Autograd and autocast keep
their state by thread, and would mix the ranks up. So there the pass runs on a thread of its own, and hands
each collective back. Only one of the two threads runs at a time.
"""

import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from labkit.errors import Aborted
from labkit.pytorch.randomness import states_kept

T = TypeVar("T")


class _Ended(NamedTuple):
    result: Any = None
    error: BaseException | None = None


class Aside:
    def __init__(self, on_greenlet: bool):
        self._on_greenlet = on_greenlet
        self._context = contextvars.Context()
        self._requests: queue.SimpleQueue[Callable[[], Any] | _Ended] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[_Ended] = queue.SimpleQueue()

    def run(self, function: Callable[[], T]) -> T:
        """Run a pass, which may call `on_rank`."""
        self._context = contextvars.copy_context()
        if not self._on_greenlet:
            return function()
        thread = threading.Thread(target=self._context.run, args=(self._carry_out, function), daemon=True)
        thread.start()
        while callable(request := self._requests.get()):
            try:
                with states_kept():  # other ranks seed the same generators meanwhile
                    reply = _Ended(request())
            except BaseException:
                self._replies.put(_Ended(error=Aborted()))
                raise
            self._replies.put(reply)
        thread.join()
        return _result_of(request)

    def on_rank(self, function: Callable[[], T]) -> T:
        """From within a pass: call a function that uses `Comm`."""
        if not self._on_greenlet:
            return self._context.run(function)  # on a GPU, autograd has a thread of its own
        self._requests.put(function)
        return _result_of(self._replies.get())

    def _carry_out(self, function: Callable[[], Any]) -> None:
        try:
            self._requests.put(_Ended(function()))
        except BaseException as error:
            self._requests.put(_Ended(error=error))


def _result_of(ended: _Ended) -> Any:
    if ended.error:
        raise ended.error
    return ended.result
