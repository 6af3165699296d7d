"""Which samples of a stream each worker takes.

Every worker reads the whole stream, and keeps its own part of each global batch. So N workers see exactly
what one would, and all of them learn of an epoch's end at the same step.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.data.sampler import Sampler, Share
from labkit.data.split import Streamed

_SKIPPED_AT_ONCE = 256


class StreamSampler(Sampler):
    def __init__(self, comm: Comm, stream: Iterator[Streamed], reads_ahead: bool):
        super().__init__(length=None, seed=0)
        self._comm = comm
        self._stream = stream
        self._reads_ahead = reads_ahead
        self._waiting: deque[Streamed] = deque()  # read, and not yet taken
        self._reading: Handle | None = None
        self._taken = 0
        self._epochs = 0

    @property
    def epochs(self) -> float:
        """Only whole ones, as nobody knows how far off the end is."""
        while self._taken < self.seen:  # it was resumed, and a stream has no way to jump
            with self._comm.work("data"):
                self._next_batch(min(self.seen - self._taken, _SKIPPED_AT_ONCE))
        return self._epochs

    def take(self, global_batch: int, rank: int, workers: int) -> Share:
        with self._comm.work("data"):
            if self._reading:
                self._reading.wait()
            samples = self._next_batch(global_batch)
        if self._reads_ahead:
            self._reading = self._comm.spawn(partial(self._read_ahead, global_batch))
        batch = np.fromiter(samples, object)
        untrained = self._untrained(batch)
        self.seen += len(batch)
        return Share(untrained[rank::workers], len(batch), spare=batch[:1])

    def _next_batch(self, size: int) -> list[Any]:
        """It is shorter at an epoch's end."""
        samples: list[Any] = []
        ends_epoch = False
        while len(samples) < size and not ends_epoch:
            sample, ends_epoch = self._waiting.popleft() if self._waiting else next(self._stream)
            samples.append(sample)
        self._taken += len(samples)
        self._epochs += ends_epoch
        return samples

    def _read_ahead(self, size: int) -> None:
        with self._comm.work("data", key="prefetch"):
            while len(self._waiting) < size:
                self._waiting.append(next(self._stream))
