"""Every call that a script makes to torch.distributed comes through here, on its way to a backend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from labkit.pytorch.script.backend import Backend
from labkit.pytorch.script.call_notes import CallNotes
from labkit.pytorch.script.link import Link
from labkit.pytorch.script.operations import OPERATORS, Operation, read_operation
from labkit.pytorch.script.rows import Transfer
from labkit.pytorch.script.steps import Steps
from labkit.pytorch.script.waits import Waits, is_main_line
from labkit.pytorch.script.wrapping import intercept, wrap
from labkit.runtime.script import protocol


class Collectives:
    """With no `backend` of ours, all calls go to the script's own."""

    def __init__(self, link: Link, steps: Steps, notes: CallNotes, waits: Waits, backend: Backend | None):
        self._link = link
        self._steps = steps
        self._phases = steps.phases
        self._notes = notes
        self._waits = waits
        self._backend = backend
        self._backends_seen: set[tuple[str, str]] = set()  # by group and kind of device

    def install(self) -> None:
        for operator in OPERATORS:
            if hasattr(torch.ops.c10d, operator):
                intercept("c10d", operator, partial(self._call, operator))
        wrap(dist, "init_process_group", self._make_group)
        wrap(dist, "new_group", self._make_group)

    def _call(self, operator: str, go_on: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        operation = read_operation(operator, arguments)
        if operation is None:
            return go_on()
        number = self._notes.add_operation(operation)
        is_main = is_main_line()
        # Within a backward pass, a gradient hook's callbacks may make calls from a backend's threads.
        if not (is_main or self._waits.is_in_backward):
            return self._run(operation, go_on)

        if is_main:
            self._steps.note_call(operation)
        called = self._phases.marks.now()
        transfer = Transfer(
            operation.name, operation.nbytes, _label(operation), operation.peer, number, called
        )
        self._phases.transfers.append(transfer)
        if is_main and not operation.is_async:  # NCCL runs it on the script's stream, and we on its thread
            with self._waits.waiting(transfer):
                result = self._run(operation, go_on)
        else:
            self._notes.wait_for(number if self._phases.current == "wait" else 0)
            result = self._run(operation, go_on)

        boxed_work = result[-1] if isinstance(result, tuple) else result
        if boxed_work is not None and (work := dist.Work.unbox(boxed_work)):
            self._waits.follow(transfer, work, operation.example, operation.is_async)
        return result

    def _run(self, operation: Operation, go_on: Callable[[], Any]) -> Any:
        if self._backend and self._backend.takes(operation):
            self._link.post_once(protocol.Backend("labkit", ""))
            return operation.result(self._backend.start(operation))
        self._name_backend(operation)
        return go_on()

    def _name_backend(self, operation: Operation) -> None:
        device = operation.example.device
        if (key := (operation.group.group_name, device.type)) in self._backends_seen:
            return
        self._backends_seen.add(key)
        pairs = (pair.split(":") for pair in dist.get_backend_config(operation.group).split(","))
        name = next((name for kind, name in pairs if kind == device.type), "the script's backend")
        gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
        self._link.post_once(protocol.Backend(name, gpu))

    def _make_group(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_local_synchronization"):  # then only its members call
            return make(*args, **kwargs)
        self._notes.wait_for(self._notes.add_new_group(make.__name__))
        group = make(*args, **kwargs)
        self._notes.wait_for(0)
        return group


def _label(operation: Operation) -> str:
    """Its group, as in `CallRow`."""
    is_everyone = operation.ranks == tuple(range(dist.get_world_size()))
    return "" if is_everyone else " ".join(map(str, operation.ranks))
