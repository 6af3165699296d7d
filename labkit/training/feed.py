"""A worker's batches. Those of a set that is read by index are fetched a step ahead, on a lane."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.config.groups import BatchSettings
from labkit.data.dataset import Dataset
from labkit.data.lazy import LazyArray
from labkit.data.sampler import Sampler
from labkit.device import Array, beside
from labkit.training.progress import Step


class MicroBatch(NamedTuple):
    """What one forward and backward pass takes. A step has `accumulate` of them."""

    inputs: Array | None  # None for a `Profile`
    labels: Array | None
    samples: int  # an epoch's last batch can be too short to give this worker any
    step: int
    number: int  # within its step, from 1
    is_last: bool


class Feed:
    def __init__(self, comm: Comm, data: Dataset | None, weights: Array, sampler: Sampler):
        self._comm = comm.group(range(comm.size), "feed")
        self._data = data
        self._weights = weights  # batches go to their device
        self._sampler = sampler
        self._fetching: dict[bytes, Handle] = {}  # by their rows

    def micro_batches(self, step: Step) -> Iterator[MicroBatch]:
        count = step.config.accumulate
        for number, rows in enumerate(split(step.share.rows, count), start=1):
            inputs, labels = self._load(rows)
            if number == count:
                self._fetch_next_step(step.config)
            yield MicroBatch(inputs, labels, len(rows), step.number, number, is_last=number == count)

    def _load(self, rows: Array) -> tuple[Array, Array]:
        """The span shows how long the step was held up: all the reading that fetching ahead did not hide."""
        with self._comm.work("data"):
            if self._data is None:
                return None, None
            fetched = self._fetching.pop(rows.tobytes(), None)
            inputs, labels = fetched.wait() if fetched else self._data.train.batch(rows)
            return beside(self._weights, inputs), beside(self._weights, labels)

    def _fetch_next_step(self, settings: BatchSettings) -> None:
        """If the batch size changes first, this reading is wasted, and no harm is done."""
        if not (self._data and isinstance(self._data.train.x, LazyArray)):
            return
        sampler = copy.copy(self._sampler)  # so that the real one does not move on
        share = sampler.take(settings.global_batch_size, self._comm.rank, self._comm.size)
        self._fetching = {}
        for rows in split(share.rows, settings.accumulate):
            self._fetching[rows.tobytes()] = self._comm.spawn(partial(self._fetch, rows.copy()))

    def _fetch(self, rows: Array) -> tuple[Array, Array]:
        assert self._data
        with self._comm.work("data", key="prefetch"):
            return self._data.train.batch(rows)
