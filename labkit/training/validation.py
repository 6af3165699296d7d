"""The end of an epoch: its mean training loss, and the loss and accuracy over the whole validation set."""

import math
from typing import NamedTuple

import numpy as np

from labkit.comm.channel import context_of
from labkit.comm.collectives import boundaries
from labkit.comm.comm import Comm
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.split import Split
from labkit.device import Cost, to_host
from labkit.nn.model import Model
from labkit.nn.network import SequentialModel
from labkit.nn.score import Score
from labkit.record.tables import EpochRow
from labkit.training.progress import Losses

_MOST_FEATURES = 1 << 18  # in a batch
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 512


class Validation(NamedTuple):
    loss: float = math.nan
    accuracy: float = math.nan


def validate(
    comm: Comm, model: Model, data: Dataset, config: Config, epoch: int, losses: Losses, shared: bool
) -> Validation:
    """Workers with the same weights can have the work `shared`. Otherwise rank 0 scores its own alone."""
    if not shared and comm.rank != 0:
        return Validation()
    if shared:
        _average_buffers(comm, model)
    score = Score()
    if data.validation is not None:
        batches = _own_batches(model, data, config, comm.rank, comm.size if shared else 1)
        score = _score_batches(comm, model, data.validation, batches, config.top_k)
    if shared:
        losses, score = _sum_over_workers(comm, losses, score)
    validation = Validation(_ratio(score.loss, score.terms), _ratio(score.first, score.labels))
    if comm.rank == 0:
        mean_loss, in_top_k = _ratio(losses.total, losses.samples), _ratio(score.in_top_k, score.labels)
        context_of(comm).recorder.add(EpochRow(epoch, comm.time(), mean_loss, validation.accuracy, in_top_k))
        if not math.isnan(validation.loss):
            comm.log("validation_loss", validation.loss)
    return validation


def _ratio(total: float, count: float) -> float:
    return float(total / count) if count else math.nan


def _own_batches(model: Model, data: Dataset, config: Config, rank: int, workers: int) -> list[range]:
    assert data.validation is not None
    rows = range(data.validation.length or 0)
    if model.needs_whole_batch:  # so the batches must not depend on the number of workers
        return _cut(rows, config.global_batch_size)[rank::workers]
    size = config.batch_size  # the only one that is known to fit the user's own model
    if isinstance(model, SequentialModel):
        size = int(np.clip(_MOST_FEATURES // math.prod(data.shape), _SMALLEST_BATCH, _LARGEST_BATCH))
    cuts = boundaries(len(rows), workers)
    return _cut(rows[cuts[rank] : cuts[rank + 1]], size)


def _cut(rows: range, size: int) -> list[range]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _score_batches(comm: Comm, model: Model, held_out: Split, batches: list[range], top_k: int) -> Score:
    cost = sum((layer.forward for layer in model.layers), Cost())
    totals = np.zeros(len(Score._fields))
    for rows in batches:
        with comm.work("validate", cost.for_batch(len(rows))):  # a span a batch shows that it is alive
            model.samples = len(rows)
            totals += model.score(model.on_device(held_out.batch(np.array(rows))), top_k)
    return Score(*totals)


def _sum_over_workers(comm: Comm, losses: Losses, score: Score) -> tuple[Losses, Score]:
    totals = np.array([*losses, *score], "float64")
    comm.allreduce(totals)
    return Losses(*totals[: len(losses)]), Score(*totals[len(losses) :])


def _average_buffers(comm: Comm, model: Model) -> None:
    """Each worker's running statistics come from its own batches. Their mean makes all replicas the same."""
    buffers = {name: buffer for name, buffer in model.buffers.items() if buffer.dtype.kind == "f"}
    if not buffers or comm.size == 1:
        return
    flat = np.concatenate([to_host(buffer).astype("float64").ravel() for buffer in buffers.values()])
    comm.allreduce(flat)
    flat /= comm.size
    start = 0
    for name, buffer in buffers.items():
        model.set_buffer(name, flat[start : start + buffer.size].reshape(buffer.shape))
        start += buffer.size
