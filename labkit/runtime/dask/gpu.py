"""A worker's `Endpoint` on a GPU.

All lanes compute on the default stream, which keeps their kernels in the order they were launched. Copies
to and from pinned host memory go on side streams, so they overlap those kernels. CuPy keeps a pool of
pinned buffers, so a steady run allocates none.
"""

import queue
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cupy
import cupyx
from numpy.typing import DTypeLike

from labkit.comm.endpoint import Handle, Parcel, Relayed, Span
from labkit.comm.work import current_lane, enter_lane
from labkit.device import Array, Shape, on_gpu
from labkit.runtime.dask.endpoint import SocketEndpoint
from labkit.runtime.dask.nccl import NcclSums, recorded
from labkit.runtime.dask.waits import Promise

_ANCHOR_LIFE = 10.0  # seconds; an event's elapsed time is a float32, which coarsens as it grows


class GpuEndpoint(SocketEndpoint):
    def __init__(self, gpu: int, *arguments: Any):
        super().__init__(*arguments)
        self.gpu = gpu  # its number in this process

    def begin(self) -> None:
        cupy.cuda.Device(self.gpu).use()
        self._down, self._up = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        self._nccl = NcclSums(self)
        self._staged: Handle | None = None  # the last message that went by the staging lane
        self._unread: deque[tuple[Span, tuple[Any, float], Any, Any]] = deque()
        super().begin()
        self._anchor = self._drop_anchor()

    def finish(self) -> None:
        super().finish()
        self.synchronize()
        self._read_events()

    def free(self) -> None:
        super().free()
        if hasattr(self, "_nccl"):
            cupy.cuda.Device(self.gpu).use()
            self._nccl.close()
            self._unread.clear()
            cupy.get_default_memory_pool().free_all_blocks()  # the next run on this GPU may be another's

    def empty(self, shape: Shape, dtype: DTypeLike, host: bool = False) -> Array:
        return super().empty(shape, dtype) if host else cupy.empty(shape, dtype)

    def post(self, x: Array, to: int, space: str, header: bytes, priority: float) -> Handle:
        send = partial(super().post, to=to, space=space, header=header, priority=priority)
        if not on_gpu(x) and (self._staged is None or self._staged.done):
            return send(x)
        # A host array queues too while others are being staged, as messages must keep their order.
        ready, step = recorded(), current_lane().step

        def stage() -> Handle | None:
            if not on_gpu(x):
                return send(x)
            enter_lane("send", step)
            pinned = cupyx.empty_pinned(x.shape, x.dtype)
            self._copy(self._down, ready, x, lambda: x.get(stream=self._down, out=pinned, blocking=False))
            send(pinned)
            return None

        self._staged = self.spawn("staging", stage)
        return Relayed(self._staged)  # on the GPU it is free once copied; on the host, once sent

    def take(self, space: str, source: int | None, at_once: bool = False) -> Parcel:
        return super().take(space, source)  # a socket cannot be read into a GPU's memory

    def to_device(self, data: Array) -> Array:
        x, pinned = cupy.empty(data.shape, data.dtype), cupyx.empty_pinned(data.shape, data.dtype)
        pinned[...] = data
        # The pool may have handed out memory that kernels still queued are using.
        self._copy(self._up, recorded(), x, lambda: x.set(pinned, stream=self._up))
        return x

    def native_allreduce(
        self, x: Array, addresses: Sequence[int], space: str, call: str, meet: Callable[[], None]
    ) -> bool:
        if not (on_gpu(x) and self.contacts[self.address].nccl and NcclSums.can_sum(x)):
            return not on_gpu(x) and super().native_allreduce(x, addresses, space, call, meet)
        meet()
        self._nccl.allreduce(x, addresses, space)
        return True

    def synchronize(self) -> None:
        recorded().synchronize()

    def mark(self) -> Any:
        """The main lane only launches kernels, so its times must be the device's. Other lanes really wait."""
        return recorded() if current_lane().name == "main" else self.time()

    def record_span(self, span: Span, start: Any, end: Any) -> None:
        if isinstance(start, float):
            super().record_span(span, start, end)
            return
        self._unread.append((span, self._anchor, start, end))
        self._read_events()

    def _read_events(self) -> None:
        while self._unread and self._unread[0][3].done:
            span, (anchor, when), *events = self._unread.popleft()
            super().record_span(span, *(when + cupy.cuda.get_elapsed_time(anchor, e) / 1e3 for e in events))
        if current_lane().work is None and self.time() - self._anchor[1] > _ANCHOR_LIFE:
            self._anchor = self._drop_anchor()

    def _drop_anchor(self) -> tuple[Any, float]:
        """An event whose time on the run's clock is known."""
        (event := recorded()).synchronize()
        return event, self.time()

    def _copy(self, stream: Any, ready: Any, x: Array, start_copy: Callable[[], object]) -> None:
        if not x.size:
            return
        stream.wait_event(ready)
        before = recorded(stream)
        start_copy()
        (after := recorded(stream)).synchronize()
        end, lane = self.time(), "send" if stream is self._down else "receive"
        span = Span(lane, current_lane().step, "copy", x.nbytes, "", -1)
        super().record_span(span, end - cupy.cuda.get_elapsed_time(before, after) / 1e3, end)

    def _run_lane(self, lane: "queue.SimpleQueue[tuple[Callable[[], Any], Promise] | None]") -> None:
        cupy.cuda.Device(self.gpu).use()  # each thread has a current device of its own
        super()._run_lane(lane)
