"""Copies between the GPU and pinned host memory, for messages that NCCL does not carry.

They go on side streams, so they overlap the kernels. CuPy keeps a pool of pinned buffers, so a steady run
allocates none.
"""

import threading
from collections.abc import Callable
from typing import Any

import cupy
import cupyx

from labkit.comm.timeline import Span
from labkit.comm.work import current_lane
from labkit.device import Array
from labkit.transport.gpu.events import Event, record_event, seconds_between
from labkit.transport.gpu.timeline import GpuTimeline


class Staging:
    def __init__(self, timeline: GpuTimeline):
        self.bytes_copied = 0
        self._timeline = timeline
        self._count_lock = threading.Lock()
        self._streams = {lane: cupy.cuda.Stream(non_blocking=True) for lane in ("send", "receive")}

    def to_host(self, x: Array, ready: Event) -> Array:
        """`ready` is an event after the kernels that wrote `x`."""
        pinned = cupyx.empty_pinned(x.shape, x.dtype)
        self._copy("send", ready, x, lambda stream: x.get(stream=stream, out=pinned, blocking=False))
        return pinned

    def to_device(self, data: Array) -> Array:
        pinned = cupyx.empty_pinned(data.shape, data.dtype)
        pinned[...] = data
        x = cupy.empty(data.shape, data.dtype)
        ready = record_event()  # the pool may have handed out memory that kernels still queued are using
        self._copy("receive", ready, x, lambda stream: x.set(pinned, stream=stream))
        return x

    def _copy(self, lane: str, ready: Event, x: Array, start_copy: Callable[[Any], object]) -> None:
        if not x.size:
            return
        stream = self._streams[lane]
        stream.wait_event(ready)
        before = record_event(stream)
        start_copy(stream)
        after = record_event(stream)
        after.synchronize()
        span = Span(lane=lane, step=current_lane().step, phase="copy", nbytes=x.nbytes, key="", peer=-1)
        self._timeline.record_just_ended(span, seconds_between(before, after))
        with self._count_lock:
            self.bytes_copied += x.nbytes
