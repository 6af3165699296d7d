"""Stores without servers. Each is one method, run for every bucket on a lane beside the backward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from labkit.comm import native
from labkit.comm.collectives import split
from labkit.comm.comm import Comm, collective
from labkit.compression import compressed
from labkit.compression.compressors import Compressor
from labkit.device import Array, Shape
from labkit.kvstore.update import Update
from labkit.optimizer import State


class BucketOptimizer:
    """The optimizer as a strategy sees it: set up for one step, and holding one bucket's state."""

    def __init__(
        self, comm: Comm, update: Update, state: State, shapes: Sequence[Shape], compressor: Compressor | None
    ):
        self.step = update.step
        self._comm = comm
        self._update = update
        self._state = state
        self._shapes = shapes
        self._compressor = compressor
        self._overflowed = False

    def update(self, weights: Array, grads: Array) -> None:
        """Take one step, in place. Pass arrays of the same size each time, as the state has that size."""
        self._update_part(weights, grads, float)

    def _update_part(self, weights: Array, grads: Array, over_shards: Callable[[float], float]) -> None:
        with self._comm.work(
            "update", self._update.cost(weights), nbytes=weights.nbytes, key=self._comm._key
        ):
            self._overflowed |= not self._update.apply(weights, grads, self._state, over_shards)


class Strategy:
    """A way to turn every worker's gradients into new weights. Subclass it and pass one as `kvstore=`."""

    local = False
    """False: `grads` is this worker's part of the global batch's mean, so the ranks' are to be summed, and
    all replicas stay equal. True: it is the mean over this worker's own batch, and replicas may differ."""

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        """Update one bucket's flat `weights` in place. `grads` may be overwritten.

        `state` is this bucket's own, and lasts from step to step.
        """
        raise NotImplementedError


class Allreduce(Strategy):
    """Every worker gets the sum of all gradients, and makes the same update."""

    def __init__(self, algorithm: Any = "auto"):
        self._algorithm = algorithm

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        if optimizer._compressor and self._algorithm == "auto":
            compressed.allreduce(comm, grads, optimizer._compressor, optimizer._shapes, state)
        else:
            comm.allreduce(grads, self._algorithm)
        optimizer.update(weights, grads)


class Zero(Strategy):
    """The ring allreduce with the update between its halves, where each rank has one chunk's sum.

    The traffic is the same, but each rank holds and updates only 1/N of the optimizer's state.
    Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models" (2020).
    """

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        weight_chunks, grad_chunks = split(weights, comm.size), split(grads, comm.size)
        narrow = optimizer._compressor
        if narrow:
            compressed.narrow_reduce_scatter(comm, grads, narrow)
        else:
            with collective(comm, "reduce_scatter", grads, ring=True) as ring:
                native.reduce_scatter(ring, grads)  # ring_reduce_scatter, or on GPUs NCCL's

        def over_ranks(mine: float) -> float:
            comm.allreduce(total := np.array([mine]))
            return float(total[0])

        optimizer._update_part(weight_chunks[comm.rank], grad_chunks[comm.rank], over_ranks)
        # A model that computes in float16 needs no more than that of the other ranks' chunks.
        if narrow and optimizer._update.may_overflow:
            compressed.narrow_allgather(comm, weights, narrow, keep_own=True)
        else:
            with collective(comm, "allgather", weights, ring=True) as ring:
                native.allgather(ring, weight_chunks)  # ring_allgather, or on GPUs NCCL's


class LocalSGD(Strategy):
    """Each worker trains alone, and every `period` steps the replicas are averaged.

    Stich, "Local SGD Converges Fast and Communicates Little" (2019).
    """

    local = True

    def __init__(self, period: int, algorithm: Any = "auto"):
        self._period = period
        self._algorithm = algorithm

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        optimizer.update(weights, grads)
        if (optimizer.step + 1) % self._period == 0:
            comm.allreduce(weights, self._algorithm)
            weights /= comm.size
