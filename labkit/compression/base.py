"""What a compressor is. The built-in ones and a user's own are subclasses alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from labkit.device import Array, Shape

Log = Callable[[str, float], None]

_current_log: ContextVar[Log | None] = ContextVar("current_log", default=None)
_current_tensor: ContextVar[str] = ContextVar("current_tensor", default="")


class Compressor:
    """A way to pack a gradient into fewer bytes. It works on one float32 tensor at a time.

    Subclass it, define `encode` and `decode`, and pass an instance as `compression=`.
    """

    error_feedback = True
    """Whether what `decode` failed to give back is added to the next gradient, so that nothing is lost."""

    allreduce_bucket: Callable[..., None] | None = None
    """A method that you may define, `allreduce_bucket(comm, x, shapes, state)`, to sum `x` in place.

    Without it, the store `allreduce` has every rank gather and decode every packed gradient. Define it if
    your method has a cheaper way to sum over all ranks. `x` is a bucket, which holds tensors of these
    `shapes`, flat and end to end. `state` is a dict for this bucket, which lasts from step to step. Error
    feedback is then up to you.
    """

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        """Return the tensor `x`, packed into an array of `wire_size(x.shape)` bytes.

        `state` is a dict for this tensor, which lasts from step to step.
        """
        raise NotImplementedError

    def decode(self, packed: Array, shape: Shape) -> Array:
        """Return the values of a tensor of this shape, given the bytes from `encode` as uint8."""
        raise NotImplementedError

    def wire_size(self, shape: Shape) -> int:
        """Return the bytes that a tensor of this shape is packed into. By default it encodes one to see."""
        with logging_to(None):  # what a trial logs is no part of the run
            return self.encode(np.ones(shape, "float32"), {}).nbytes

    def tensor_name(self) -> str:
        """Return the name of the tensor that the present `encode`, `decode` or `wire_size` is for."""
        return _current_tensor.get()

    def log(self, name: str, value: float) -> None:
        """Add a number to the table `run.metrics`, under this `name`."""
        log = _current_log.get()
        if log:
            log(name, value)


@contextmanager
def logging_to(log: Log | None) -> Iterator[None]:
    """Meanwhile, `Compressor.log` calls `log`. So a compressor need not know which rank is using it."""
    token = _current_log.set(log)
    try:
        yield
    finally:
        _current_log.reset(token)


@contextmanager
def working_on(tensor_name: str) -> Iterator[None]:
    """Meanwhile, `Compressor.tensor_name` gives this."""
    token = _current_tensor.set(tensor_name)
    try:
        yield
    finally:
        _current_tensor.reset(token)
