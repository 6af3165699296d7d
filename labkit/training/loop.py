"""Data-parallel training, from one worker's view."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.comm.channel import endpoint_of
from labkit.comm.collectives import split
from labkit.comm.comm import Comm
from labkit.comm.work import current_lane
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.sampler import Sampler, Share
from labkit.device import Phantom, to_host
from labkit.kvstore.compressors import make_compressor
from labkit.kvstore.registry import kind_of
from labkit.kvstore.server import leave
from labkit.kvstore.store import Options
from labkit.kvstore.update import Update
from labkit.training.passes import Passes
from labkit.training.precision import LossScale, diverged, is_finite
from labkit.training.schedule import learning_rate, optimizer_for
from labkit.training.steering import Steering
from labkit.training.validation import validate


@dataclass
class Result:
    stopped: bool
    weights: dict[str, Any]  # from rank 0 only


def train(config: Config, hollow: bool, comm: Comm, data: Dataset | None) -> Result:
    """`config.model` is a `Blueprint`. A `Profile` has no `data`, and if it is `hollow`, no memory either."""
    with np.errstate(all="ignore"):  # rather than warn of a NaN, the loop says where it is
        result = _Worker(comm, config, hollow, data).run()
    leave(comm)
    return result


class _Worker:
    def __init__(self, comm: Comm, config: Config, hollow: bool, data: Dataset | None):
        shape, classes = (data.shape, len(data.classes)) if data else ((), 0)
        sliced = config.priority and not config.clip_norm
        options = Options(config.placement, sliced, config.max_lag, config.local_steps, config.algorithm)
        self.comm, self.data = comm, data
        self.model = config.model.build(
            shape, classes, Phantom if hollow else comm.empty, config.dtype, config.seed
        )
        self.store = kind_of(config.kvstore).open(comm, options)
        self.store.compressor = make_compressor(config.compression)
        self.passes = Passes(comm, self.model, self.store, config)
        self.steering = Steering(comm, config, self.store.in_step)
        self.sampler = Sampler(len(data.train) if data else None, config.seed)
        self.loss_scale = LossScale(config.dtype)
        self.step = 0
        self._losses = [0.0, 0.0]  # this epoch's: the sum, and the samples in it
        self._unrecorded: tuple[Any, ...] | None = None  # the last step's row, until its staleness is known

    def run(self) -> Result:
        self.comm.barrier()
        epoch = 0
        while not self._reached_limit():
            self.steering.begin(self.step)
            if self.steering.ended_by:
                break
            if epoch < int(self.sampler.epochs):
                self._end_epoch(epoch, shared=self.store.identical)
                epoch += 1
            self._take_step(self.steering.config, epoch)
            self.step += 1
        self.steering.close()
        self._settle()
        self.store.agree({bucket.key: bucket.weights for bucket in self.passes.buckets})
        if not is_finite(self.model.weights):
            diverged(self.model, self.step - 1, "a weight")
        self._end_epoch(epoch, shared=True)
        weights = self.model.named(self.model.weights) if self.data and self.comm.rank == 0 else {}
        return Result(self.steering.ended_by == "stop", {name: to_host(x) for name, x in weights.items()})

    def _reached_limit(self) -> bool:
        config = self.steering.config
        return self.step >= (config.steps or math.inf) or self.sampler.epochs >= (config.epochs or math.inf)

    def _take_step(self, config: Config, epoch: int) -> None:
        comm, passes = self.comm, self.passes
        current_lane().step = self.step
        start, epochs_before = comm.time(), self.sampler.epochs
        share = self.sampler.take(config.global_batch_size, comm.rank, comm.size)
        rate = learning_rate(config, epochs_before, self.sampler.epochs)
        loss = 0.0
        for number, rows in enumerate(split(share.rows, config.accumulate), start=1):
            with comm.work("data"):
                batch = self.data.train.batch(rows) if self.data else (None, None)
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
        self._unrecorded = (comm.rank, self.step, epoch, start, comm.time(), samples, mean_loss, rate)

    def _divisor(self, config: Config, share: Share) -> int:
        """Dividing by the global batch gives one learning rate one meaning, whatever the store."""
        own = self.store.local or (config.async_scale == "local" and not self.store.in_step)
        return max(len(share.rows), 1) if own else share.total

    def _settle(self) -> None:
        """Finish off the last step, once all its buckets are back."""
        if self._unrecorded is None:
            return
        outcome, row, self._unrecorded = self.passes.settle(), self._unrecorded, None
        endpoint_of(self.comm).recorder.rows["steps"].append((*row, outcome.staleness))
        if outcome.overflowed and not self.loss_scale.can_shrink:
            diverged(self.model, row[1], "the sum of the workers' gradients")
        self.loss_scale.note(outcome.overflowed)
        if self.loss_scale.active and self.loss_scale.calm == 0:
            self.comm.log("loss_scale", self.loss_scale.value)

    def _end_epoch(self, epoch: int, shared: bool) -> None:
        self._settle()
        if self.data:
            top_k = self.steering.config.top_k
            validate(self.comm, self.model, self.data.validation, top_k, epoch, self._losses, shared)
        self._losses = [0.0, 0.0]
