"""Applies a compressor to a flat run of tensors, with error feedback."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

from labkit.comm.comm import Comm
from labkit.compression.compressors import Compressor
from labkit.device import Array, Shape, beside, has_values, namespace, on_gpu


class Codec:
    """`state` keeps the residual and each tensor's own state. A `Profile`'s arrays get sizes but no work."""

    def __init__(self, comm: Comm, compressor: Compressor, shapes: Sequence[Shape], state: dict[str, Any]):
        self.state = state
        self._comm = comm
        self._compressor = compressor
        self._shapes = shapes
        self._starts = [0, *accumulate(map(math.prod, shapes))]
        sizes = vars(compressor).setdefault("_wire_sizes", {})  # by default each takes a trial encoding
        sizes |= {shape: int(compressor.wire_size(shape)) for shape in shapes if shape not in sizes}
        self._packed_starts = [0, *accumulate(sizes[shape] for shape in shapes)]
        self.nbytes = self._packed_starts[-1]
        compressor._log = comm.log

    def tensors(self, x: Array) -> Iterator[tuple[int, Array]]:
        """Views of flat `x`, one a tensor, with their positions."""
        for position, shape in enumerate(self._shapes if has_values(x) else ()):
            yield position, x[self._starts[position] : self._starts[position + 1]].reshape(shape)

    def state_of(self, position: int) -> dict[str, Any]:
        return self.state.setdefault("tensors", {}).setdefault(str(position), {})

    def with_residual(self, x: Array) -> Array:
        """What is owed: `x`, plus all that earlier steps failed to send. Subtract from it what gets sent."""
        if "residual" not in self.state:
            self.state["residual"] = namespace(x).zeros_like(x)
        self.state["residual"] += x
        return self.state["residual"]

    def pack(self, x: Array) -> Array:
        compressor, packed = self._compressor, self._comm.empty_like(x, self.nbytes, "uint8")
        for position, tensor in self.tensors(self.with_residual(x) if compressor.error_feedback else x):
            with self._explaining("encode", tensor):
                code = namespace(x).ascontiguousarray(compressor.encode(tensor, self.state_of(position)))
            room = self._room(packed, position)
            if code.nbytes != room.nbytes:
                raise ValueError(
                    f"{type(compressor).__name__}.encode gave {code.nbytes} bytes for the shape "
                    f"{tensor.shape}, but its wire_size is {room.nbytes}; it must follow from the shape alone"
                )
            room[...] = code.reshape(-1).view("uint8")
            if compressor.error_feedback:
                tensor -= self._decode(packed, position)
        return packed

    def unpack(self, packed: Array, out: Array, add: bool = False) -> None:
        for position, tensor in self.tensors(out):
            if add:
                tensor += self._decode(packed, position)
            else:
                tensor[...] = self._decode(packed, position)

    def _room(self, packed: Array, position: int) -> Array:
        return packed[self._packed_starts[position] : self._packed_starts[position + 1]]

    def _decode(self, packed: Array, position: int) -> Array:
        shape = self._shapes[position]
        room = self._room(packed, position)
        room = room.copy() if on_gpu(room) else room  # a GPU cannot read a float from an odd address
        with self._explaining("decode", room):
            return beside(room, self._compressor.decode(room, shape)).reshape(shape)

    @contextmanager
    def _explaining(self, method: str, x: Array) -> Iterator[None]:
        """CuPy raises a TypeError where its arrays are mixed with NumPy's."""
        try:
            yield
        except TypeError as error:
            if not on_gpu(x):
                raise
            raise TypeError(
                f"{type(self._compressor).__name__}.{method} cannot take a GPU's array ({error}). "
                'Write it for CuPy too, as docs/gpus.md shows, or use device="cpu".'
            ).with_traceback(error.__traceback__) from None
