"""The end of an epoch: its mean training loss, and the accuracy over the whole validation set."""

import math
from typing import NamedTuple

import numpy as np

from labkit.comm.channel import context_of
from labkit.comm.collectives import boundaries
from labkit.comm.comm import Comm
from labkit.data.dataset import Split
from labkit.device import Array, Cost, beside, namespace, to_host
from labkit.nn.model import Model
from labkit.record.tables import EpochRow
from labkit.training.progress import Losses

_MOST_FEATURES = 1 << 18  # in a batch
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 512


class Score(NamedTuple):
    """Sums over samples. Classes have the two counts, and numbers have the loss."""

    first: float = math.nan  # how many have the right label first
    in_top_k: float = math.nan
    loss: float = math.nan


def validate(
    comm: Comm, model: Model, held_out: Split | None, top_k: int, epoch: int, losses: Losses, shared: bool
) -> None:
    """Workers with the same weights can have the work `shared`. Otherwise rank 0 scores its own alone."""
    if not shared and comm.rank != 0:
        return
    if shared:
        _average_buffers(comm, model)
    score = Score()
    if held_out is not None:
        cuts = boundaries(len(held_out), comm.size if shared else 1)
        score = _score_rows(comm, model, held_out, range(cuts[comm.rank], cuts[comm.rank + 1]), top_k)
    if shared:
        losses, score = _sum_over_workers(comm, losses, score)
    if comm.rank == 0:
        _record(comm, epoch, losses, score, len(held_out) if held_out else math.nan)


def _score_rows(comm: Comm, model: Model, held_out: Split, rows: range, top_k: int) -> Score:
    cost = sum((layer.forward for layer in model.layers), Cost())
    features = math.prod(held_out.x.shape[1:])
    size = int(np.clip(_MOST_FEATURES // features, _SMALLEST_BATCH, _LARGEST_BATCH))
    totals = np.zeros(len(Score._fields))
    for start in rows[::size]:
        stop = min(start + size, rows.stop)
        with comm.work("validate", cost.for_batch(stop - start)):  # a span a batch shows that it is alive
            inputs, labels = held_out.batch(slice(start, stop))
            totals += _score_batch(model, beside(model.weights, inputs), beside(model.weights, labels), top_k)
    return Score(*totals)


def _score_batch(model: Model, inputs: Array, labels: Array, top_k: int) -> Score:
    outputs = model.predict(inputs)  # (samples, classes)
    if labels.dtype.kind == "f":
        return Score(loss=model.loss_of(outputs, labels))
    of_label = outputs[namespace(outputs).arange(len(labels)), labels]
    beaten = outputs < of_label[:, None]  # a tie or a NaN is not beaten, and so counts against the label
    place = (~beaten).sum(axis=1)
    is_number = of_label == of_label  # NaN is not equal to itself
    first = is_number & (place == 1)
    in_top_k = is_number & (place <= top_k)
    return Score(int(first.sum()), int(in_top_k.sum()))


def _sum_over_workers(comm: Comm, losses: Losses, score: Score) -> tuple[Losses, Score]:
    totals = np.array([*losses, *score])
    comm.allreduce(totals)
    return Losses(*totals[: len(losses)]), Score(*totals[len(losses) :])


def _record(comm: Comm, epoch: int, losses: Losses, score: Score, held_out: float) -> None:
    row = EpochRow(
        epoch=epoch,
        time=comm.time(),
        loss=losses.total / losses.samples if losses.samples else math.nan,
        accuracy=score.first / held_out,
        top_k_accuracy=score.in_top_k / held_out,
    )
    context_of(comm).recorder.add(row)
    validation_loss = score.loss / held_out
    if not math.isnan(validation_loss):
        comm.log("validation_loss", validation_loss)


def _average_buffers(comm: Comm, model: Model) -> None:
    """Each worker's running statistics come from its own batches. Their mean makes all replicas the same."""
    buffers = [buffer for buffer in model.buffers.values() if buffer.dtype.kind == "f"]
    if not buffers or comm.size == 1:
        return
    flat = np.concatenate([to_host(buffer).astype("float64").ravel() for buffer in buffers])
    comm.allreduce(flat)
    flat /= comm.size
    start = 0
    for buffer in buffers:
        mean = flat[start : start + buffer.size]
        buffer[...] = beside(buffer, mean.reshape(buffer.shape))
        start += buffer.size
