"""The copies of its state that a rank keeps, where the runtime can find them after a failure."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from labkit.device import Array, has_values, on_gpu, to_host
from labkit.record.checkpoint import Piece

_LARGE = 1 << 20  # bytes; the system has to clear new memory of this size, which is slower than copying


class Keeper:
    def __init__(self) -> None:
        # A failure can come when only some ranks have finished a step. With two, they have one in common.
        self.snapshots: deque[list[Piece]] = deque(maxlen=2)
        self.weights: Piece | None = None
        self.live_state: Callable[[], Piece] | None = None  # of a rank whose state is whole at any time
        self._spare: defaultdict[int, list[Array]] = defaultdict(list)  # memory to use again, by its size

    def copy(self, x: Array) -> Array:
        """A copy on the same device."""
        if not has_values(x):
            return x
        if on_gpu(x) or x.nbytes < _LARGE:
            return x.copy()
        spare = self._spare[x.nbytes]
        memory = spare.pop() if spare else np.empty(x.nbytes, "uint8")
        flat = np.frombuffer(memory.data, x.dtype)
        weakref.finalize(flat, spare.append, memory)  # once nobody has the copy, or any view of it
        copy = flat.reshape(x.shape)
        copy[...] = x
        return copy

    def move_to_host(self) -> None:
        """On the rank's own thread, as it leaves a run that has failed."""
        for pieces in self.snapshots:
            pieces[:] = [piece.with_arrays(on_host) for piece in pieces]

    def hand_over(self) -> list[Piece]:
        """Once the rank has stopped: give up all that is in the host's memory."""
        pieces = [piece for snapshot in self.snapshots.copy() for piece in snapshot]
        if self.weights:
            pieces.append(self.weights)
        if self.live_state:
            pieces.append(self.live_state().with_arrays(self.copy))
        self.forget()
        return [piece for piece in pieces if not any(map(on_gpu, piece.arrays.values()))]

    def forget(self) -> None:
        self.snapshots.clear()
        self.weights = None
        self.live_state = None
        self._spare.clear()


def on_host(x: Array) -> Array:
    """`x` itself, if it is there already."""
    return to_host(x) if on_gpu(x) else x
