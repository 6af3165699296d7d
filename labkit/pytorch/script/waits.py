"""When a script's transfers end, and when it waits for them."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from labkit.pytorch.script.call_notes import CallNotes
from labkit.pytorch.script.marks import Mark
from labkit.pytorch.script.phases import Phases
from labkit.pytorch.script.rows import Transfer
from labkit.pytorch.script.wrapping import intercept, untraced, wrap

_MOST_OPEN = 256  # transfers that are remembered in case the script waits for them


@dataclass(slots=True, eq=False)
class _Open:
    """A transfer for which the script has yet to wait."""

    transfer: Transfer
    work: dist.Work  # kept, so that the script is handed this very object
    address: int  # of its output
    future: Any = None


class Waits:
    def __init__(self, phases: Phases, notes: CallNotes):
        self.is_in_backward = False
        self._phases = phases
        self._marks = phases.marks
        self._notes = notes
        self._open: deque[_Open] = deque(maxlen=_MOST_OPEN)
        self._computed: tuple[Mark, int] | None = None  # when backward's own work ended, and at which switch

    def install(self) -> None:
        intercept("_c10d_functional", "wait_tensor", self._wait_for_tensor)
        wrap(dist.Work, "wait", self._wait_for_work)
        wrap(dist, "_broadcast_coalesced", self._wait_within)  # DDP's, of buffers such as batch norm's

    def follow(self, transfer: Transfer, work: dist.Work, output: torch.Tensor, is_async: bool) -> None:
        """Learn when it ends: from its future if it has one, and else from the script's wait."""
        entry = _Open(transfer, work, _address_of(output))
        transfer.ended = None
        with suppress(RuntimeError):  # some of gloo's have no future
            entry.future = work.get_future()
            # On a GPU this is called at once, on a stream that waits for the transfer.
            entry.future.add_done_callback(lambda _: self._end(transfer))
        self._open.append(entry)
        if is_async and _is_in_autograd():
            queue_callback = torch.autograd.Variable._execution_engine.queue_callback
            queue_callback(partial(self._note_computed, transfer))

    @contextmanager
    def waiting(self, transfer: Transfer | None) -> Iterator[None]:
        """If the wait raises, the log goes on showing it. That tells the caller that the cause is a peer."""
        outer = self._phases.current
        mark = self._phases.enter("wait")
        if transfer:
            transfer.waited = mark if transfer.waited is None else transfer.waited
            self._notes.wait_for(transfer.number)
        try:
            yield
            self._notes.wait_for(0)
        finally:
            if transfer:
                self._end(transfer)
            self._phases.enter(outer)

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """DDP waits for its buckets in C++, once autograd has no more to compute and before it returns."""
        self._computed = None
        earlier = set(self._open)
        self.is_in_backward = True
        try:
            yield
        finally:
            self.is_in_backward = False
        self._notes.wait_for(0)
        done = [entry for entry in self._opened_since(earlier) if entry.future and entry.future.done()]
        if done and self._computed and self._computed[1] == len(self._phases.switches):
            self._close(done, waited=self._computed[0])
            self._phases.add_wait(self._computed[0], [entry.transfer for entry in done])

    @untraced
    def _note_computed(self, transfer: Transfer) -> None:
        """Autograd calls this at its end. It was queued before DDP's own callback, and so comes first."""
        self._phases.stretch(self._phases.current)
        self._computed = self._marks.now(), len(self._phases.switches)
        if transfer.ended is None:
            self._notes.wait_for(transfer.number)

    def _wait_for_work(self, wait: Callable[..., bool], work: dist.Work, *args: Any, **kwargs: Any) -> bool:
        if not is_main_line():
            return wait(work, *args, **kwargs)
        with self.waiting(self._take_open(lambda entry: entry.work is work)):
            return wait(work, *args, **kwargs)

    def _wait_for_tensor(self, wait: Callable[[], torch.Tensor], arguments: dict[str, Any]) -> torch.Tensor:
        """As DTensor and compiled code wait."""
        tensor = arguments["tensor"]
        if tensor.is_meta or not is_main_line():
            return wait()
        address = _address_of(tensor)
        with self.waiting(self._take_open(lambda entry: entry.address == address)):
            return wait()

    def _wait_within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a function that starts transfers and waits for them, all in C++."""
        if not is_main_line():
            return function(*args, **kwargs)
        earlier = set(self._open)
        with self.waiting(None):
            result = function(*args, **kwargs)
            self._close(self._opened_since(earlier), waited=self._marks.now())
        return result

    def _opened_since(self, earlier: set[_Open]) -> list[_Open]:
        return [entry for entry in list(self._open) if entry not in earlier]

    def _take_open(self, is_it: Callable[[_Open], bool]) -> Transfer | None:
        for entry in reversed(list(self._open)):
            if is_it(entry):
                self._open.remove(entry)
                return entry.transfer
        return None

    def _close(self, entries: list[_Open], waited: Mark) -> None:
        for entry in entries:
            self._open.remove(entry)
            entry.transfer.waited = waited
            self._end(entry.transfer)

    def _end(self, transfer: Transfer) -> None:
        if transfer.ended is None:
            transfer.ended = self._marks.now()


def is_main_line() -> bool:
    """The main thread, or autograd's while the main thread waits for it."""
    return threading.current_thread() is threading.main_thread() or _is_in_autograd()


def _is_in_autograd() -> bool:
    return torch._C._current_graph_task_id() >= 0


def _address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
