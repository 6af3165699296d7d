"""Accuracy over the whole validation set."""

import math

import numpy as np

from labkit.comm.channel import context_of
from labkit.comm.collectives import boundaries
from labkit.comm.comm import Comm
from labkit.data.dataset import Split
from labkit.device import Array, Cost, beside, namespace, to_host
from labkit.nn.model import Model
from labkit.record.tables import EpochRow

_VALUES = 1 << 18  # features in a batch, at most


def validate(
    comm: Comm,
    model: Model,
    held_out: Split | None,
    top_k: int,
    epoch: int,
    losses: list[float],
    shared: bool,
) -> None:
    """Record an epoch. `losses` is this worker's summed training loss, and the samples in that sum.

    Workers with the same weights can have the work `shared`. Otherwise rank 0 scores its own alone.
    """
    if not shared and comm.rank != 0:
        return
    if shared:
        _average_buffers(comm, model)
    totals = np.array([*losses, 0.0, 0.0, 0.0])  # then those of `_score`
    if held_out is not None:
        cuts = boundaries(len(held_out), comm.size if shared else 1)
        first, last = cuts[comm.rank], cuts[comm.rank + 1]
        cost = sum((layer.forward for layer in model.layers), Cost())
        size = max(8, min(512, _VALUES // math.prod(held_out.x.shape[1:])))
        with comm.work("validate", cost.for_batch(last - first)):
            for start in range(first, last, size):
                batch = held_out.batch(slice(start, min(start + size, last)))
                x, labels = (beside(model.weights, array) for array in batch)
                totals[2:] += _score(model, x, labels, top_k)
    if shared:
        comm.allreduce(totals)
    if comm.rank == 0:
        loss = totals[0] / totals[1] if totals[1] else math.nan
        accuracy, top_k_accuracy, held_out_loss = totals[2:] / (len(held_out) if held_out else math.nan)
        context_of(comm).recorder.add(EpochRow(epoch, comm.time(), loss, accuracy, top_k_accuracy))
        if not math.isnan(held_out_loss):
            comm.log("validation_loss", held_out_loss)


def _score(model: Model, x: Array, labels: Array, top_k: int) -> tuple[float, float, float]:
    """For classes, the samples whose label comes first, and in the top k. For numbers, the summed loss."""
    scores = model.predict(x)
    if labels.dtype.kind == "f":
        return math.nan, math.nan, model.loss_of(scores, labels)
    own = scores[namespace(scores).arange(len(labels)), labels][:, None]
    place = (~(scores < own)).sum(axis=1)  # so a tie, or a NaN, counts against it
    finite = own[:, 0] == own[:, 0]
    return int((finite & (place == 1)).sum()), int((finite & (place <= top_k)).sum()), math.nan


def _average_buffers(comm: Comm, model: Model) -> None:
    """Each worker's running statistics come from its own batches. Their mean makes all replicas the same."""
    buffers = [buffer for buffer in model.buffers.values() if buffer.dtype.kind == "f"]
    if buffers and comm.size > 1:
        comm.allreduce(
            flat := np.concatenate([to_host(buffer).astype("float64").ravel() for buffer in buffers])
        )
        means = np.split(flat / comm.size, np.cumsum([buffer.size for buffer in buffers]))
        for buffer, mean in zip(buffers, means, strict=False):
            buffer[...] = beside(buffer, mean.reshape(buffer.shape))
