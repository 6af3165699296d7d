"""The forward and backward passes, interleaved with the exchange of buckets.

Backward finishes the last layer first, so that bucket can travel while earlier layers still compute.
The next forward pass needs the first layer first, and waits for each bucket only when it gets there.
"""

from collections.abc import Callable

from labkit.comm.comm import Comm
from labkit.device import Cost
from labkit.nn.model import NO_GRADIENT, Model
from labkit.training.buckets import Bucket
from labkit.training.divergence import check_loss
from labkit.training.exchange import GradientExchange
from labkit.training.feed import MicroBatch
from labkit.training.updates import UpdatePlan


class Passes:
    def __init__(self, comm: Comm, model: Model, exchange: GradientExchange, seed: int, overlap: bool):
        self._comm = comm
        self._model = model
        self._exchange = exchange
        self._seed = seed
        self._overlap = overlap
        self._starting_at = {bucket.first: bucket for bucket in exchange.buckets}

    def forward(self, batch: MicroBatch) -> float:
        """Return the sum of the batch's losses."""
        self._model.entropy = (self._seed, self._comm.rank, batch.step, batch.number)
        self._model.samples = batch.samples
        loss = self._run_forward(batch)
        self._exchange.complete()  # the pass has needed every bucket, so this does not wait
        check_loss(self._model, batch.step, loss, batch.content)
        return loss

    def backward(self, batch: MicroBatch, plan: UpdatePlan) -> None:
        """Compute the batch's gradients. The last pass of a step also sends them, bucket by bucket."""

        def send(bucket: Bucket) -> None:
            self._exchange.send(bucket, plan)

        if not batch.is_last:
            self._run_backward(batch, plan)
            self._exchange.accumulate()
        elif self._overlap:
            self._run_backward(batch, plan, when_ready=send)
        else:  # the needless wait: no push until all of backward is done
            self._run_backward(batch, plan)
            for bucket in reversed(self._exchange.buckets):
                send(bucket)

    def _run_forward(self, batch: MicroBatch) -> float:
        uncharged = Cost()  # of the layers that have run since the clock was last charged

        def before_layer(layer: int) -> None:
            nonlocal uncharged
            if bucket := self._starting_at.get(layer):
                work.charge(uncharged)
                self._exchange.wait_for(bucket)
                uncharged = bucket.forward.for_batch(batch.samples)

        loss = 0.0
        with self._comm.work("forward") as work:
            if batch.samples or self._model.needs_every_worker:
                loss = self._model.forward(batch.content, before_layer)
            else:
                for bucket in self._exchange.buckets:
                    before_layer(bucket.first)
            work.charge(uncharged)
        return loss

    def _run_backward(
        self, batch: MicroBatch, plan: UpdatePlan, when_ready: Callable[[Bucket], None] | None = None
    ) -> None:
        def after_layer(layer: int) -> None:
            if bucket := self._starting_at.get(layer):
                work.charge(bucket.backward.for_batch(batch.samples))
                if when_ready:
                    when_ready(bucket)

        with self._comm.work("backward") as work:
            if batch.samples or self._model.needs_every_worker:
                self._model.backward(after_layer, plan.scale)
            else:  # the other workers still expect a gradient from this one
                self._model.grads[...] = NO_GRADIENT
                for bucket in reversed(self._exchange.buckets):
                    after_layer(bucket.first)
