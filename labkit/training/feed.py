"""A worker's batches. Those of a set that is read by index are fetched a step ahead, on a lane."""

import copy
from functools import partial

import numpy as np

from labkit.comm.channel import NOTHING
from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.lazy import LazyArray
from labkit.data.sampler import Sampler
from labkit.device import Array, beside


class Feed:
    def __init__(self, comm: Comm, data: Dataset | None, weights: Array):
        self._comm = comm.group(range(comm.size), "feed")
        self._data = data
        self._weights = weights
        self._ahead: dict[bytes, Handle] = {}  # by their rows

    def batch(self, rows: Array) -> tuple[Array, Array]:
        """The span shows how long the step was held up: all the reading that prefetch did not hide."""
        with self._comm.work("data"):
            if self._data is None:
                return NOTHING, NOTHING
            fetched = self._ahead.pop(rows.tobytes(), None)
            x, labels = fetched.wait() if fetched else self._data.train.batch(rows)
            return beside(self._weights, x), beside(self._weights, labels)

    def look_ahead(self, sampler: Sampler, config: Config) -> None:
        """If the batch size changes first, this reading is wasted, and no harm is done."""
        if self._data and isinstance(self._data.train.x, LazyArray):
            share = copy.copy(sampler).take(config.global_batch_size, self._comm.rank, self._comm.size)
            parts = map(np.ascontiguousarray, split(share.rows, config.accumulate))
            self._ahead = {rows.tobytes(): self._comm.spawn(partial(self._read, rows)) for rows in parts}

    def _read(self, rows: Array) -> tuple[Array, Array]:
        assert self._data
        with self._comm.work("data", key="prefetch"):
            return self._data.train.batch(rows)
