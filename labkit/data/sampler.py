"""Which samples each worker takes at each step.

Every worker shuffles the same way and takes its own part of each global batch. So N workers see exactly
what one would see with the whole batch, and all of them take the same number of steps.
"""

from dataclasses import dataclass

import numpy as np

from labkit.device import Array


@dataclass
class Share:
    """One worker's part of a global batch."""

    rows: Array  # this worker's samples; an epoch's last batch may leave it none
    total: int  # over all workers
    spare: Array  # one sample, for a worker that has none and must still make a pass


class Sampler:
    """With no `length`, as for a `Profile`, there is one endless epoch."""

    def __init__(self, length: int | None, seed: int):
        self.seen = 0  # samples, over all workers and epochs
        # Of each earlier group of async workers, what `seen` was on each worker when the group ended.
        self.earlier_groups: list[list[int]] = []
        self._length = length
        self._seed = seed
        self._shuffled_epoch = -1
        self._order: Array = None  # of the samples, in that epoch

    @property
    def epochs(self) -> float:
        """How many epochs have gone by, with their fraction."""
        return self.seen / self._length if self._length else 0.0

    def take(self, global_batch: int, rank: int, workers: int) -> Share:
        """Move on by one global batch, and return this rank's share of it."""
        if self._length is None:
            batch = np.broadcast_to(0, global_batch)  # which takes no memory
        else:
            epoch, offset = divmod(self.seen, self._length)
            if epoch != self._shuffled_epoch:
                self._order = np.random.default_rng([self._seed, epoch]).permutation(self._length)
                self._shuffled_epoch = epoch
            batch = self._order[offset : offset + global_batch]
        untrained = self._untrained(batch)
        self.skip(global_batch)
        return Share(untrained[rank::workers], len(batch), spare=batch[:1])

    def skip(self, global_batch: int) -> None:
        """Move on as `take` does."""
        left_in_epoch = self._length - self.seen % self._length if self._length else global_batch
        self.seen += min(global_batch, left_in_epoch)

    def _untrained(self, batch: Array) -> Array:
        """A new group starts where the slowest of the old one was. The quicker have done their shares."""
        for seen_by_rank in self.earlier_groups:
            if max(seen_by_rank) > self.seen:
                is_behind = np.array(seen_by_rank) <= self.seen
                batch = batch[np.resize(is_behind, len(batch))]
        return batch
