"""A worker's batches. Those of a set that is read by index are fetched a step ahead, on a lane."""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.config.groups import BatchSettings
from labkit.data.dataset import Dataset
from labkit.data.sampler import Sampler
from labkit.device import Array
from labkit.nn.model import Model
from labkit.training.progress import Step
from labkit.training.stream_sampler import StreamSampler


class MicroBatch(NamedTuple):
    """What one forward and backward pass takes. A step has `accumulate` of them."""

    content: Any  # None for a `Profile`
    samples: int  # an epoch's last batch can be too short to give this worker any
    step: int
    number: int  # within its step, from 1
    is_last: bool


class Feed:
    def __init__(self, comm: Comm, data: Dataset | None, model: Model, seed: int):
        self._comm = comm.group(range(comm.size), "feed")
        self._train = train = data.train if data else None
        self._model = model
        self._seed = seed
        self._fetching: dict[tuple[int, bytes], Handle] = {}  # by their epoch and rows
        # Two lanes that drew from one generator would each get other numbers from run to run.
        self._reads_ahead = train is not None and not (train.is_held or train.generators & model.generators)
        self.sampler = Sampler(None if train is None else train.length, seed)
        if train is not None and train.length is None:
            self.sampler = StreamSampler(self._comm, train.stream(seed), self._reads_ahead)
            self._reads_ahead = False

    def micro_batches(self, step: Step) -> Iterator[MicroBatch]:
        count = step.config.accumulate
        for number, rows in enumerate(split(step.share.rows, count), start=1):
            content = self._load(rows if len(rows) else step.share.spare, step)
            if number == count and self._reads_ahead:
                self._fetch_next_step(step.config)
            yield MicroBatch(content, len(rows), step.number, number, is_last=number == count)

    def _load(self, rows: Array, step: Step) -> Any:
        """The span shows how long the step was held up: all the reading that fetching ahead did not hide."""
        with self._comm.work("data"):
            if self._train is None:
                return None
            if fetched := self._fetching.pop((step.epoch, rows.tobytes()), None):
                return self._model.on_device(fetched.wait())
            # A stream's samples have no numbers, so its place stands for them.
            place = (step.number, self._comm.rank) if self._train.length is None else (step.epoch,)
            return self._model.on_device(self._train.batch(rows, (self._seed, *place)))

    def _fetch_next_step(self, settings: BatchSettings) -> None:
        """If the batch size changes first, this reading is wasted, and no harm is done."""
        sampler = copy.copy(self.sampler)  # so that the real one does not move on
        epoch = int(sampler.epochs)
        share = sampler.take(settings.global_batch_size, self._comm.rank, self._comm.size)
        self._fetching = {}
        for rows in filter(len, split(share.rows, settings.accumulate)):
            fetch = partial(self._fetch, rows.copy(), epoch)
            self._fetching[epoch, rows.tobytes()] = self._comm.spawn(fetch)

    def _fetch(self, rows: Array, epoch: int) -> Any:
        assert self._train is not None
        with self._comm.work("data", key="prefetch"):
            return self._train.batch(rows, (self._seed, epoch))
