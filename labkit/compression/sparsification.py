"""Compressors that send only some of the values."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from labkit.compression.base import Compressor
from labkit.config.validated import Positive
from labkit.device import Array, Shape, namespace

_BYTES_PER_KEPT = 8  # a uint32 position and a float32 value


@dataclass
class TopK(Compressor):
    """Only the share `ratio` of the values that are largest in magnitude: their positions, then themselves.

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory" (2018).
    """

    name = "topk"
    ratio: Annotated[Positive, Field(le=1)] = 0.05

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        xp = namespace(x)
        k = self._kept(x.shape)
        values = x.reshape(-1)
        positions = xp.argpartition(xp.abs(values), -k)[-k:]  # of the k largest, found without a full sort
        return xp.concatenate([positions.astype("uint32"), values[positions].view("uint32")])

    def decode(self, packed: Array, shape: Shape) -> Array:
        positions, values = packed.view("uint32").reshape(2, -1)
        x = namespace(packed).zeros(math.prod(shape), "float32")
        x[positions] = values.view("float32")
        return x

    def wire_size(self, shape: Shape) -> int:
        return _BYTES_PER_KEPT * self._kept(shape)

    def _kept(self, shape: Shape) -> int:
        return math.ceil(self.ratio * math.prod(shape))
