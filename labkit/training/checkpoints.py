"""A worker's state as its piece of a checkpoint. `resuming` is the way back.

Weights, optimizer state and residuals are saved by parameter name, so they outlive a change of buckets,
servers, workers or store. What else a strategy or compressor keeps makes sense only in the same layout.
Nothing random needs saving: shuffles and dropout follow from the seed and the step.
"""

from typing import Any

import numpy as np

from labkit.comm.channel import context_of
from labkit.comm.comm import Comm
from labkit.device import Array, to_host
from labkit.kvstore.update import slots_of
from labkit.nn.model import Model
from labkit.record.checkpoint import Piece
from labkit.training.buckets import Bucket
from labkit.training.exchange import GradientExchange
from labkit.training.plain_state import flatten
from labkit.training.precision import LossScale
from labkit.training.progress import Progress


class Checkpointer:
    def __init__(
        self, comm: Comm, model: Model, exchange: GradientExchange, progress: Progress, loss_scale: LossScale
    ):
        self._comm = comm
        self._model = model
        self._store = exchange.store
        self._buckets = exchange.buckets
        self._progress = progress
        self._loss_scale = loss_scale

    def save(self) -> None:
        """Every worker calls it, once its exchanges are done. The caller's process writes the file."""
        contents = _Contents(self._model)
        with self._comm.work("checkpoint"):
            for bucket in self._buckets:
                self._add_shared_state(contents, bucket)
                self._add_own_state(contents, bucket)
            tensors = contents.tensors()
        progress = self._progress
        scale = self._loss_scale
        info = {
            "t": contents.updates,
            "own": contents.own,
            "seen": progress.sampler.seen,
            "epoch": progress.epoch,
            "losses": list(progress.losses),
            "loss_scale": [scale.value, scale.steps_unchanged] if scale.active else None,
        }
        piece = Piece(self._comm.rank, progress.step, self._store.traits.in_step, info, tensors)
        context_of(self._comm).recorder.pieces.append(piece)

    def _add_shared_state(self, contents: "_Contents", bucket: Bucket) -> None:
        """The weights and the optimizer's state. Unless replicas differ, rank 0's copy will do."""
        traits = self._store.traits
        if not (traits.local or self._comm.rank == 0):
            if traits.shards_state:
                self._store.optimizer_state(bucket.key)  # which hands rank 0 our chunk
            return
        state = self._store.optimizer_state(bucket.key)
        contents.add("weights", bucket, bucket.weights)
        contents.updates[bucket.key] = state.get("t", 0)
        for slot, values in slots_of(state).items():
            contents.add(f"optimizer/{slot}", bucket, values)

    def _add_own_state(self, contents: "_Contents", bucket: Bucket) -> None:
        own = self._store.own_state(bucket.key)
        if own.residual is not None:
            contents.add("residual", bucket, own.residual)
        contents.own[bucket.key] = flatten(own.rest, contents.own_tensors)


class _Contents:
    """A piece, as it is gathered bucket by bucket."""

    def __init__(self, model: Model):
        self.updates: dict[str, int] = {}  # by bucket
        self.own: dict[str, Any] = {}  # by bucket, as from `flatten`
        self.own_tensors: dict[str, Array] = {}
        self._model = model
        self._flats: dict[str, Array] = {}  # by kind, each laid out like the weights

    def add(self, kind: str, bucket: Bucket, values: Array) -> None:
        if kind not in self._flats:
            self._flats[kind] = np.zeros(self._model.weights.size, values.dtype)
        self._flats[kind][bucket.part] = to_host(values)

    def tensors(self) -> dict[str, Array]:
        tensors = dict(self.own_tensors)
        for name, buffer in self._model.buffers.items():
            tensors[f"buffers/{name}"] = to_host(buffer)
        for kind, flat in self._flats.items():
            for name, values in self._model.named(flat).items():
                tensors[f"{kind}/{name}"] = values
        return tensors
