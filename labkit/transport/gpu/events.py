"""CUDA events: how the host learns what the GPU has done, and when."""

from typing import Any

import cupy

Event = Any  # a cupy.cuda.Event
_NOT_READY = 600  # cudaErrorNotReady


def record_event(stream: Any = None) -> Event:
    """An event that is done once all that is now queued on a stream is. By default, the kernels' stream."""
    event = cupy.cuda.Event(block=True)  # waiting for it frees the core
    event.record(stream)
    return event


def is_done(event: Event) -> bool:
    """After a CUDA error this raises, where CuPy's `event.done` would be False for ever."""
    status = cupy.cuda.runtime.eventQuery(event.ptr)
    if status == _NOT_READY:
        return False
    cupy.cuda.runtime.check_status(status)
    return True


def seconds_between(first: Event, last: Event) -> float:
    return cupy.cuda.get_elapsed_time(first, last) / 1e3
