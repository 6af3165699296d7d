"""Watching a script's communication: when each transfer starts and ends, and when the script waits for it.

PyTorch's dispatcher passes every operator through a list of keys. A kernel under one that is always in the
list, BackendSelect, sees each collective on its way to gloo or NCCL, and can send it to our backend instead.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from labkit.pytorch.script.backend import Backend
from labkit.pytorch.script.call_notes import CallNotes
from labkit.pytorch.script.link import Link
from labkit.pytorch.script.marks import Mark
from labkit.pytorch.script.operations import OPERATORS, Operation, read_operation
from labkit.pytorch.script.rows import Transfer
from labkit.pytorch.script.steps import Steps
from labkit.pytorch.script.wrapping import untraced, wrap
from labkit.runtime.script import protocol

_KEY = "BackendSelect"
_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_MOST_OPEN = 256  # transfers that are remembered in case the script waits for them


class _Open:
    """A transfer for which the script has yet to wait. Its `work` is kept, to stay the same object."""

    def __init__(self, transfer: Transfer, work: Any, address: int):
        self.transfer = transfer
        self.work = work
        self.address = address  # of its output
        self.future: Any = None


class Collectives:
    def __init__(self, link: Link, steps: Steps, backend: Backend | None):
        self._link = link
        self._steps = steps
        self._phases = steps.phases
        self._marks = steps.phases.marks
        self._backend = backend
        self._notes = CallNotes(link.start)
        self._libraries = [torch.library.Library(name, "IMPL") for name in ("c10d", "_c10d_functional")]
        self._open: list[_Open] = []
        self._backends_seen: set[tuple[str, str]] = set()
        self._is_in_forward = False
        self._received_from: Operation | None = None  # the latest receive since the last forward pass
        self._computed: tuple[Mark, int] | None = None  # when backward's own work ended, and at which switch

    def install(self) -> None:
        c10d, functional = self._libraries
        for operator, name in OPERATORS.items():
            if hasattr(torch.ops.c10d, operator):
                overload = getattr(torch.ops.c10d, operator).default
                names = [argument.name for argument in overload._schema.arguments]
                defaults = {each.name: each.default_value for each in overload._schema.arguments}
                kernel = partial(self._call, overload, name, names, defaults)
                c10d.impl(operator, untraced(kernel), _KEY, with_keyset=True)
        functional.impl("wait_tensor", untraced(self._wait_for_tensor), _KEY, with_keyset=True)
        wrap(dist.Work, "wait", self._wait_for_work)
        wrap(dist, "_broadcast_coalesced", self._wait_within)  # DDP's, of buffers such as batch norm's
        wrap(dist, "init_process_group", self._make_group)
        wrap(dist, "new_group", self._make_group)

    # What shows that several ranks work on the same samples

    def begin_forward(self, first_input: torch.Tensor | None) -> None:
        self._is_in_forward = True
        if self._received_from and first_input is not None and first_input.requires_grad:
            self._note_pipeline(self._received_from)
        self._received_from = None

    def end_forward(self) -> None:
        self._is_in_forward = False

    def _note_sharing(self, operation: Operation) -> None:
        """Activations that are summed within a forward pass, or sent on after one."""
        sums = operation.name in ("allreduce", "reduce_scatter")
        if sums and self._is_in_forward and operation.example.ndim > 1:
            self._steps.samples.sharing[operation.group.group_name] = operation.group.size()
        elif operation.name == "send" and self._steps.is_between_passes:
            self._note_pipeline(operation)
        elif operation.name == "recv":
            self._received_from = operation

    def _note_pipeline(self, operation: Operation) -> None:
        self._steps.samples.sharing["pipeline"] = operation.group.size()
        self._steps.samples.is_pipeline = True

    # Calls

    def _call(
        self, overload: Any, name: str, names: list[str], defaults: dict[str, Any], keys: Any, *args: Any
    ) -> Any:
        operation = read_operation(name, defaults | dict(zip(names, args, strict=False)))
        ranks = _ranks_of(operation)
        if ranks is None:
            return overload.redispatch(keys & _LATER_KEYS, *args)
        nbytes = operation.size() * operation.example.element_size()
        number = self._notes.add_operation(operation, ranks, nbytes)
        run = partial(self._run, overload, operation, ranks, keys, args)
        if not _is_main_line():
            return run()

        self._note_sharing(operation)
        self._steps.write_if_long()
        self._phases.stretch(self._phases.current)
        group = "" if ranks == tuple(range(dist.get_world_size())) else " ".join(map(str, ranks))
        transfer = Transfer(name, nbytes, group, operation.peer, number, called=self._marks.now())
        self._phases.transfers.append(transfer)
        if operation.is_async:
            self._notes.wait_for(number if self._phases.current == "wait" else 0)
            result = run()
        else:  # NCCL runs it on the script's own stream, and our backend on the script's own thread
            with self._waiting(transfer):
                result = run()
        self._follow(transfer, operation, result[-1] if isinstance(result, tuple) else result)
        return result

    def _run(self, overload: Any, operation: Operation, ranks: tuple[int, ...], keys: Any, args: Any) -> Any:
        if self._backend and overload._schema.returns and self._backend.takes(operation):
            self._link.post_once(protocol.Backend("labkit", ""))
            work = self._backend.start(operation, ranks).boxed()
            return (args[0], work) if len(overload._schema.returns) == 2 else work
        self._note_backend(operation)
        return overload.redispatch(keys & _LATER_KEYS, *args)

    def _note_backend(self, operation: Operation) -> None:
        device = operation.example.device
        if (key := (operation.group.group_name, device.type)) in self._backends_seen:
            return
        self._backends_seen.add(key)
        pairs = (pair.split(":") for pair in dist.get_backend_config(operation.group).split(","))
        name = next((name for kind, name in pairs if kind == device.type), "the script's backend")
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._link.post_once(protocol.Backend(name, gpu))

    def _follow(self, transfer: Transfer, operation: Operation, boxed_work: Any) -> None:
        """Learn when it ends: from its future if it has one, and else from the script's wait."""
        work = None if boxed_work is None else dist.Work.unbox(boxed_work)
        if work is None:
            return
        entry = _Open(transfer, work, _address_of(operation.example))
        transfer.ended = None
        with suppress(RuntimeError):  # some of gloo's have no future
            entry.future = work.get_future()
            # On a GPU this is called at once, on a stream that waits for the transfer.
            entry.future.add_done_callback(lambda _: self._end(transfer))
        self._open = [*self._open[-_MOST_OPEN:], entry]
        if operation.is_async and torch._C._current_graph_task_id() >= 0:
            queue_callback = torch.autograd.Variable._execution_engine.queue_callback
            queue_callback(untraced(partial(self._note_computed, transfer)))

    def _end(self, transfer: Transfer) -> None:
        if transfer.ended is None:
            transfer.ended = self._marks.now()

    # Waits

    @contextmanager
    def _waiting(self, transfer: Transfer | None) -> Iterator[None]:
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

    def _take_open(self, is_it: Callable[[_Open], bool]) -> Transfer | None:
        for entry in reversed(self._open):
            if is_it(entry):
                self._open.remove(entry)
                return entry.transfer
        return None

    def _wait_for_work(self, wait: Callable[..., bool], work: Any, *args: Any, **kwargs: Any) -> bool:
        if not _is_main_line():
            return wait(work, *args, **kwargs)
        with self._waiting(self._take_open(lambda entry: entry.work is work)):
            return wait(work, *args, **kwargs)

    def _wait_for_tensor(self, keys: Any, tensor: torch.Tensor) -> torch.Tensor:
        """As DTensor and compiled code wait."""
        wait = partial(torch.ops._c10d_functional.wait_tensor.default.redispatch, keys & _LATER_KEYS, tensor)
        if tensor.is_meta or not _is_main_line():
            return wait()
        address = _address_of(tensor)
        with self._waiting(self._take_open(lambda entry: entry.address == address)):
            return wait()

    def _wait_within(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a function that starts transfers and waits for them, all in C++."""
        if not _is_main_line():
            return function(*args, **kwargs)
        earlier = list(self._open)
        with self._waiting(None):
            result = function(*args, **kwargs)
            self._close([entry for entry in self._open if entry not in earlier], waited=self._marks.now())
        return result

    def _make_group(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_local_synchronization"):  # then only its members call
            return make(*args, **kwargs)
        self._notes.wait_for(self._notes.add_new_group(make.__name__))
        group = make(*args, **kwargs)
        self._notes.wait_for(0)
        return group

    @contextmanager
    def in_backward(self) -> Iterator[None]:
        """DDP waits for its buckets in C++, once autograd has no more to compute and before it returns."""
        self._computed = None
        earlier = list(self._open)
        yield
        self._notes.wait_for(0)
        done = [
            entry for entry in self._open if entry not in earlier and entry.future and entry.future.done()
        ]
        if done and self._computed and self._computed[1] == len(self._phases.switches):
            self._close(done, waited=self._computed[0])
            self._phases.add_wait(self._computed[0], [entry.transfer for entry in done])

    def _note_computed(self, transfer: Transfer) -> None:
        """Autograd calls this at its end. It was queued before DDP's own callback, and so comes first."""
        self._phases.stretch(self._phases.current)
        self._computed = self._marks.now(), len(self._phases.switches)
        if transfer.ended is None:
            self._notes.wait_for(transfer.number)

    def _close(self, entries: list[_Open], waited: Mark) -> None:
        for entry in entries:
            self._open.remove(entry)
            entry.transfer.waited = waited
            self._end(entry.transfer)


def _is_main_line() -> bool:
    """The main thread, or autograd's while the main thread waits for it."""
    return threading.current_thread() is threading.main_thread() or torch._C._current_graph_task_id() >= 0


def _ranks_of(operation: Operation) -> tuple[int, ...] | None:
    """None for a call that is not to be watched: the compiler's rehearsal, or one in a group made by hand."""
    if not (operation.outputs or operation.inputs) or operation.example.is_meta:
        return None
    try:
        return tuple(dist.get_process_group_ranks(operation.group))
    except (KeyError, ValueError):
        return None


def _address_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
