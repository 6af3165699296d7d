"""Data-parallel training, from one worker's view."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.comm.channel import context_of
from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.comm.work import current_lane
from labkit.compression.compressors import make_compressor
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.sampler import Sampler, Share
from labkit.device import to_host
from labkit.kvstore.registry import kind_of
from labkit.kvstore.server import leave
from labkit.kvstore.store import Options
from labkit.kvstore.update import Update
from labkit.record.checkpoint import Checkpoint, Piece
from labkit.record.tables import ReplicaRow, StepRow
from labkit.training import checkpoints
from labkit.training.feed import Feed
from labkit.training.passes import Passes
from labkit.training.precision import LossScale, diverged, is_finite
from labkit.training.schedule import learning_rate, optimizer_for
from labkit.training.steering import Steering
from labkit.training.validation import validate

_REPLICA_SAMPLE = 64  # weights


@dataclass
class Result:
    stopped: bool
    weights: dict[str, Any]  # from rank 0 only


def train(config: Config, start: Checkpoint | None, comm: Comm, data: Dataset | None) -> Result:
    """`config.model` is a `Blueprint`. A `Profile` has no `data`, and on the `virtual` clock no memory."""
    with np.errstate(all="ignore"):  # rather than warn of a NaN, the loop says where it is
        result = _Worker(comm, config, start, data).run()
    leave(comm)
    return result


class _Worker:
    def __init__(self, comm: Comm, config: Config, start: Checkpoint | None, data: Dataset | None):
        shape, classes = (data.shape, len(data.classes)) if data else ((), 0)
        sliced = config.priority and not config.clip_norm
        options = Options(config.placement, sliced, config.max_lag, config.local_steps, config.algorithm)
        self.comm, self.data = comm, data
        self.model = config.model.build(
            shape, classes, comm.empty if data else context_of(comm).placeholder, config.dtype, config.seed
        )
        self.model.on_greenlet = context_of(comm).on_greenlet
        self.feed = Feed(comm, data, self.model.weights)
        if start:
            checkpoints.restore_weights(start, self.model)
        self.store = kind_of(config.kvstore).open(comm, options)
        self.store.compressor = make_compressor(config.compression)
        self.passes = Passes(comm, self.model, self.store, config)
        self.steering = Steering(comm, config, self.store.in_step)
        self.sampler = Sampler(len(data.train) if data else None, config.seed)
        self.loss_scale = LossScale(config.dtype)
        self.step = self.epoch = 0
        self._losses = [0.0, 0.0]  # this epoch's: the sum, and the samples in it
        self._unrecorded: tuple[Any, ...] | None = None  # the last step's row, until its staleness is known
        if start:
            self._resume(start)

    def run(self) -> Result:
        self.comm.barrier()
        while not self._reached_limit():
            self.steering.begin(self.step)
            if self.steering.ended_by:
                break
            if self.epoch < int(self.sampler.epochs):
                self._end_epoch(shared=self.store.identical)
                self.epoch += 1
            self._take_step(self.steering.config)
            self.step += 1
            if self.step % (self.steering.config.checkpoint_every or math.inf) == 0:
                self._checkpoint()
        self.steering.close()
        self._settle()
        if self.store.in_step:  # before replicas are averaged, which a run that went on would not do here
            self._checkpoint()
        self.store.agree({bucket.key: bucket.weights for bucket in self.passes.buckets})
        if not self.store.in_step:
            self._checkpoint()
        if not is_finite(self.model.weights):
            diverged(self.model, self.step - 1, "a weight")
        self._end_epoch(shared=True)
        weights = dict(self.model.export()) if self.data and self.comm.rank == 0 else {}
        return Result(self.steering.ended_by == "stop", {name: to_host(x) for name, x in weights.items()})

    def _reached_limit(self) -> bool:
        config = self.steering.config
        return self.step >= (config.steps or math.inf) or self.sampler.epochs >= (config.epochs or math.inf)

    def _take_step(self, config: Config) -> None:
        comm, passes = self.comm, self.passes
        current_lane().step = self.step
        start, epochs_before = comm.time(), self.sampler.epochs
        share = self.sampler.take(config.global_batch_size, comm.rank, comm.size)
        rate = learning_rate(config, epochs_before, self.sampler.epochs)
        loss = 0.0
        for number, rows in enumerate(split(share.rows, config.accumulate), start=1):
            batch = self.feed.batch(rows)
            if number == config.accumulate:
                self.feed.look_ahead(self.sampler, config)
            self.model.entropy = (config.seed, comm.rank, self.step, number)
            loss += passes.forward(batch, len(rows))
            self._settle()  # forward has needed every bucket, so this does not wait
            if self.data and not math.isfinite(loss):
                layer = self.model.overflowing_layer(batch[0])
                diverged(self.model, self.step, f"the output of {layer}" if layer else "the loss")
            scale = self.loss_scale.value / self._divisor(config, share)
            if number < config.accumulate:
                passes.accumulate(len(rows), scale)
            else:
                optimizer = optimizer_for(config, rate, self.loss_scale.value)
                update = Update(optimizer, self.step, config.clip_norm, self.loss_scale.active)
                passes.backward(len(rows), scale, update, checked=not self.loss_scale.can_shrink)
        samples = len(share.rows)
        self._losses = [self._losses[0] + loss, self._losses[1] + samples]
        mean_loss = loss / samples if samples else math.nan
        self._unrecorded = (comm.rank, self.step, self.epoch, start, comm.time(), samples, mean_loss, rate)

    def _divisor(self, config: Config, share: Share) -> int:
        """Dividing by the global batch gives one learning rate one meaning, whatever the store."""
        own = self.store.local or (config.async_scale == "local" and not self.store.in_step)
        return max(len(share.rows), 1) if own else share.total

    def _settle(self) -> None:
        """Finish off the last step, once all its buckets are back."""
        if self._unrecorded is None:
            return
        outcome, row, self._unrecorded = self.passes.settle(), self._unrecorded, None
        context_of(self.comm).recorder.add(StepRow(*row)._replace(staleness=outcome.staleness))
        if self.data and self.store.in_step and (row[1] + 2).bit_count() == 1:
            self._note_replica(row[1])
        if outcome.overflowed and not self.loss_scale.can_shrink:
            diverged(self.model, row[1], "the sum of the workers' gradients")
        self.loss_scale.note(outcome.overflowed)
        if self.loss_scale.active and self.loss_scale.calm == 0:
            self.comm.log("loss_scale", self.loss_scale.value)

    def _note_replica(self, step: int) -> None:
        """A few weights, at ever rarer steps, from which a diagnosis sees whether replicas drift apart."""
        weights, rows = self.model.weights, context_of(self.comm).recorder
        sample = to_host(weights[:: math.ceil(weights.size / _REPLICA_SAMPLE)])
        for value in sample.tolist():
            rows.add(ReplicaRow(self.comm.rank, step, self.store.identical, value))

    def _end_epoch(self, shared: bool) -> None:
        self._settle()
        if self.data:
            top_k = self.steering.config.top_k
            validate(self.comm, self.model, self.data.validation, top_k, self.epoch, self._losses, shared)
        self._losses = [0.0, 0.0]

    def _checkpoint(self) -> None:
        self._settle()
        # A run that has diverged keeps its last good checkpoint.
        if not (self.data and is_finite(self.model.weights)):
            return
        with self.comm.work("checkpoint"):
            info, tensors = checkpoints.capture(
                self.steering.config, self.model, self.store, self.passes.buckets
            )
        info |= {"seen": self.sampler.seen, "epoch": self.epoch, "losses": self._losses}
        info["loss_scale"] = [self.loss_scale.value, self.loss_scale.calm] if self.loss_scale.active else None
        piece = Piece(self.comm.rank, self.step, self.store.in_step, info, tensors)
        context_of(self.comm).recorder.pieces.append(piece)

    def _resume(self, start: Checkpoint) -> None:
        """Async workers, which were at different steps, all go back to where the slowest was."""
        checkpoints.restore_state(start, self.steering.config, self.model, self.store, self.passes.buckets)
        info = min(start.info, key=lambda each: each["seen"])
        self.step, self.epoch, self.sampler.seen = start.step, info["epoch"], info["seen"]
        losses = np.array([each["losses"] for each in start.info])
        self._losses = losses[self.comm.rank :: self.comm.size].sum(axis=0).tolist()
        if self.loss_scale.active and info["loss_scale"]:
            self.loss_scale.value, self.loss_scale.calm = info["loss_scale"]
