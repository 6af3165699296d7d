"""A large payload that is still on the wire, and so can be read straight to where it is wanted."""

import threading
from collections.abc import Callable
from io import BufferedIOBase

import numpy as np

from labkit.device import Array, Phantom
from labkit.errors import Aborted
from labkit.runtime.dask.waits import Promise, Waits
from labkit.runtime.failure import MESSAGE

LARGE = 1 << 20  # bytes; below this, one more copy costs less than the hand-over between threads
_SEGMENT = 1 << 19  # bytes; what is read at once, and is still in cache when it is added


def read_into(stream: BufferedIOBase, out: Array, add: bool, progress: Callable[[], None]) -> None:
    """`out` is flat and contiguous."""
    length = _SEGMENT // out.itemsize
    scratch = np.empty(length, out.dtype) if add else None
    for start in range(0, out.size, length):
        part = out[start : start + length]
        target = part if scratch is None else scratch[: part.size]
        if stream.readinto(target.view("uint8").data) < target.nbytes:
            raise ConnectionError("the peer hung up within a frame")
        if add:
            part += target
        progress()


class Inflow:
    """The thread that reads the socket does the reading, so that the receiver's wait is like any other."""

    def __init__(self, waits: Waits, source: int, outline: Phantom):
        self.outline = outline
        self._waits = waits
        self._claimed = threading.Event()
        self._read = Promise(waits, MESSAGE, source)

    def pour(self, out: Array, add: bool) -> None:
        """For the receiver."""
        if out.flags.c_contiguous and out.flags.writeable:
            self._destination = out.reshape(-1), add
            self._claimed.set()
            self._read.wait()
        else:
            self.pour(copy := out.copy(), add)
            out[...] = copy

    def release(self) -> None:
        """A payload that was refused must still be taken off the wire."""
        if not self._claimed.is_set():
            self.pour(np.empty(self.outline.shape, self.outline.dtype), False)

    def serve(self, stream: BufferedIOBase, progress: Callable[[], None]) -> None:
        """For the thread that reads."""
        while not self._claimed.wait(0.05):
            if self._waits.aborted.is_set():
                raise Aborted
        with np.errstate(all="ignore"):
            read_into(stream, *self._destination, progress)
        self._read.keep()
