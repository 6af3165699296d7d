"""Accuracy over the whole validation set."""

import math

import numpy as np

from labkit.comm.channel import endpoint_of
from labkit.comm.collectives import boundaries
from labkit.comm.comm import Comm
from labkit.data.dataset import Split
from labkit.device import Cost, beside, namespace
from labkit.nn.model import Model

_BATCH = 512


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
    counts = np.array([*losses, 0.0, 0.0])  # then samples whose label is first, and is in the top k
    if held_out is not None:
        cuts = boundaries(len(held_out), comm.size if shared else 1)
        first, last = cuts[comm.rank], cuts[comm.rank + 1]
        cost = sum((layer.forward for layer in model.layers), Cost())
        with comm.work("validate", cost.for_batch(last - first)):
            for start in range(first, last, _BATCH):
                batch = held_out.batch(slice(start, min(start + _BATCH, last)))
                x, labels = (beside(model.weights, array) for array in batch)
                scores = model.predict(x)
                own = scores[namespace(scores).arange(len(labels)), labels][:, None]
                # Counting those not below it treats a tie, or a NaN, as a miss.
                place = (~(scores < own)).sum(axis=1)
                finite = own[:, 0] == own[:, 0]
                counts[2:] += int((finite & (place == 1)).sum()), int((finite & (place <= top_k)).sum())
    if shared:
        comm.allreduce(counts)
    if comm.rank == 0:
        loss = counts[0] / counts[1] if counts[1] else math.nan
        accuracies = counts[2:] / (len(held_out) if held_out else math.nan)
        endpoint_of(comm).recorder.rows["epochs"].append((epoch, comm.time(), loss, *accuracies))
