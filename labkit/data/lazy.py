"""Features that are read sample by sample, for sets too large to hold."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

from labkit.device import Array, Shape

HELD = min(1 << 30, psutil.virtual_memory().total // 16)  # bytes; every worker has a copy of a smaller set


class LazyArray:
    """Indexing it picks rows and reads nothing; `numpy.asarray` reads them."""

    def __init__(self, read: Callable[[int], Array], length: int, shape: Shape, dtype: str, identity: str):
        self.dtype = np.dtype(dtype)
        self.identity = identity  # equal for equal contents
        self.rows = np.arange(length)
        self._read = read
        self._sample_shape = shape

    @property
    def shape(self) -> Shape:
        return (len(self.rows), *self._sample_shape)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Array | slice) -> "LazyArray":
        picked = copy.copy(self)
        picked.rows = self.rows[rows]
        return picked

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        x = np.empty(self.shape, dtype or self.dtype)
        for place, row in enumerate(self.rows.tolist()):
            x[place] = self._read(row)
        return x

    def held_if_small(self) -> Array:
        """Read it now if it fits: a bad sample shows at once, and workers need not see its files."""
        nbytes = math.prod(self.shape) * self.dtype.itemsize
        return np.asarray(self) if nbytes <= HELD else self
