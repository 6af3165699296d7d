"""`backend="labkit"`: a script's collectives over `Comm`.

The script makes its process groups as ever, and they say who takes part. Only the bytes go another way.
"""

import pickle
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]

from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.pytorch.script import over_comm
from labkit.pytorch.script.link import Link
from labkit.pytorch.script.operations import Operation
from labkit.pytorch.script.residents import Residents


class Backend:
    """`on_error` is told of an exception on a thread of ours."""

    def __init__(self, link: Link, comm: Comm, on_error: Callable[[BaseException], None]):
        self._link = link
        self._comm = comm
        self._on_error = on_error
        self._residents = Residents(comm)
        self._algorithm = pickle.loads(link.start.command.algorithm)
        self._groups: dict[tuple[str, tuple[int, ...]], Comm] = {}
        self._latest: dict[Comm, Handle] = {}  # what each group's lane was last given
        self._running_on: dict[Comm, threading.Thread | None] = {}  # of each group's present collective
        self._receivers: dict[tuple[str, int], threading.Thread] = {}  # the latest, by tag and source

    def takes(self, operation: Operation) -> bool:
        if operation.example.device.type != "cpu":
            self._link.note("Tensors on a GPU go by the script's own backend, and not by labkit's.")
            return False
        if operation.example.layout != torch.strided:
            self._link.note("Sparse tensors go by the script's own backend, and not by labkit's.")
            return False
        return operation.has_work

    def start(self, operation: Operation) -> dist.Work:
        future: torch.futures.Future[Any] = torch.futures.Future()
        if operation.name in ("send", "recv"):
            self._start_message(operation, future)
        else:
            self._start_collective(operation, future)
        return _create_work_from_future(future)

    def _start_collective(self, operation: Operation, future: Any) -> None:
        """A group's collectives run in order on its lane. One that the script waits for can skip the lane."""
        key = operation.group.group_name, operation.ranks
        if key not in self._groups:
            self._groups[key] = self._comm.group(operation.ranks, operation.group.group_name)
        comm = self._groups[key]
        if operation.name == "allreduce" and operation.is_async:
            self._residents.admit(operation.example)
        run = partial(self._run_collective, comm, operation, future)
        is_idle = comm not in self._latest or self._latest[comm].done
        # A future's callback may make the next call and wait for it, as PowerSGD's does.
        is_in_callback = self._running_on.get(comm) is threading.current_thread()
        if is_in_callback or (is_idle and not operation.is_async):
            run()
        else:
            self._latest[comm] = comm.spawn(run)

    def _run_collective(self, comm: Comm, operation: Operation, future: Any) -> None:
        outer = self._running_on.get(comm)
        self._running_on[comm] = threading.current_thread()
        try:
            _run(partial(over_comm.run_collective, comm, operation, self._algorithm), operation, future)
        finally:
            self._running_on[comm] = outer

    def _start_message(self, operation: Operation, future: Any) -> None:
        if operation.peer < 0:
            raise NotImplementedError('with backend="labkit", recv and irecv need a src')
        tag = f"{operation.group.group_name} {operation.arguments['tag']}"
        comm = self._comm.group(operation.ranks, tag)
        if operation.name == "send":
            _run(partial(over_comm.send, comm, operation), operation, future)
            return

        # A receive must not hold up those from other ranks, or with other tags. So each has a thread.
        key = tag, operation.peer
        earlier = self._receivers.get(key)

        def receive() -> None:
            try:
                if earlier:
                    earlier.join()
                _run(partial(over_comm.receive, comm, operation), operation, future)
            except Exception as error:
                self._on_error(error)

        self._receivers = {key: thread for key, thread in self._receivers.items() if thread.is_alive()}
        self._receivers[key] = threading.Thread(target=receive, name="labkit-receiver", daemon=True)
        self._receivers[key].start()


def _run(function: Callable[[], None], operation: Operation, future: Any) -> None:
    is_inference = operation.example.is_inference()
    with (
        torch.inference_mode(is_inference),
        torch.no_grad(),
        np.errstate(all="ignore"),
    ):  # a loss scaler overflows
        function()
    future.set_result(operation.outputs)
