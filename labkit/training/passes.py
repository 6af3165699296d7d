"""A step's forward and backward passes, interleaved with the exchange of its buckets.

Backward finishes the last layer first, so that bucket can travel while earlier layers still compute.
The next forward pass needs the first layer first, and waits for each bucket only when it gets there.
"""

import math
from collections.abc import Callable

from labkit.comm.comm import Comm
from labkit.config.settings import Config
from labkit.device import Array, Cost, namespace
from labkit.kvstore.store import Outcome, Store
from labkit.kvstore.update import Update
from labkit.nn.model import Model
from labkit.training.buckets import Bucket, make_buckets
from labkit.training.precision import diverged, is_finite


class Passes:
    def __init__(self, comm: Comm, model: Model, store: Store, config: Config):
        # Clipping needs the norm of the whole gradient before any of it is applied.
        self.buckets = make_buckets(model, math.inf if config.clip_norm else config.bucket_mb * 1e6)
        self._comm = comm
        self._model = model
        self._store = store
        self._config = config
        self._starting_at = {bucket.first: bucket for bucket in self.buckets}
        self._outcome = Outcome()
        self._accumulated = namespace(model.grads).zeros_like(model.grads) if config.accumulate > 1 else None
        for bucket in self.buckets:
            store.begin(bucket.key, bucket.weights, bucket.shapes)

    def forward(self, batch: tuple[Array, Array], samples: int) -> float:
        owed = Cost()  # for the layers that have run since the clock was last charged

        def need(layer: int) -> None:
            nonlocal owed
            if bucket := self._starting_at.get(layer):
                work.charge(owed)
                self.wait_for(bucket)
                owed = bucket.forward.for_batch(samples)

        with self._comm.work("forward") as work:
            if samples:
                loss = self._model.forward(batch, need)
            else:  # an epoch's last batch can be too short to reach this worker
                loss = 0.0
                for bucket in self.buckets:
                    need(bucket.first)
            work.charge(owed)
        return loss

    def accumulate(self, samples: int, scale: float) -> None:
        """A backward pass whose gradient is only added to the step's."""
        assert self._accumulated is not None
        self._backward(samples, scale, lambda bucket: None)
        with self._comm.work("copy", Cost(kernels=1, bytes=3 * self._model.grads.nbytes)):
            self._accumulated += self._model.grads

    def backward(self, samples: int, scale: float, update: Update, checked: bool) -> None:
        """A step's last backward pass. It returns once the next forward pass can begin."""

        def send(bucket: Bucket) -> None:
            self._hand_over(bucket, update, checked)

        if self._config.overlap:
            self._backward(samples, scale, send)
        else:  # the needless wait: no push until all of backward is done
            self._backward(samples, scale, lambda bucket: None)
            for bucket in reversed(self.buckets):
                send(bucket)
        for bucket in self.buckets[:1] if self._config.priority else self.buckets:
            self.wait_for(bucket)

    def wait_for(self, bucket: Bucket) -> None:
        if bucket.pending is None:
            return
        if not bucket.pending.done:
            with self._comm.work("wait", key=bucket.key):
                bucket.pending.wait()
        outcome, bucket.pending = bucket.pending.wait(), None
        self._outcome.staleness = max(self._outcome.staleness, outcome.staleness)
        self._outcome.overflowed |= outcome.overflowed

    def settle(self) -> Outcome:
        """Wait for every bucket, and say how the last step's exchanges went."""
        for bucket in self.buckets:
            self.wait_for(bucket)
        outcome, self._outcome = self._outcome, Outcome()
        return outcome

    def _backward(self, samples: int, scale: float, then: Callable[[Bucket], None]) -> None:
        def ready(layer: int) -> None:
            if bucket := self._starting_at.get(layer):
                work.charge(bucket.backward.for_batch(samples))
                then(bucket)

        with self._comm.work("backward") as work:
            if samples:
                self._model.backward(ready, scale)
            else:
                self._model.grads[...] = 0
                for bucket in reversed(self.buckets):
                    ready(bucket.first)

    def _hand_over(self, bucket: Bucket, update: Update, checked: bool) -> None:
        grads = bucket.grads
        with self._comm.work(
            "copy", Cost(kernels=1, bytes=2 * grads.nbytes), nbytes=grads.nbytes, key=bucket.key
        ):
            if self._accumulated is not None:
                grads += self._accumulated[bucket.part]
                self._accumulated[bucket.part] = 0
            if checked and not is_finite(grads):
                diverged(self._model, update.step, "a gradient", grads_from=bucket.first)
            if update.clip_norm and not self._store.in_step:
                update = update.clipped_to(grads)
        priority = -bucket.first if self._config.priority else 0
        bucket.pending = self._store.exchange(bucket.key, grads, bucket.weights, update, priority)
