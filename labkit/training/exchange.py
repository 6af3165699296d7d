"""A worker's buckets on their way: gradients go out through the store, and new weights come back."""

import math
from collections.abc import Callable

from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.config.groups import ExchangeSettings
from labkit.device import Array, Cost, namespace
from labkit.kvstore.registry import open_store
from labkit.kvstore.store import Outcome
from labkit.nn.model import NO_GRADIENT, Model
from labkit.training.buckets import Bucket, make_buckets
from labkit.training.divergence import diverged, is_finite
from labkit.training.progress import Step
from labkit.training.updates import UpdatePlan


def as_one_bucket(settings: ExchangeSettings) -> ExchangeSettings:
    """These settings, for a model that must travel whole. No part of it can then have priority."""
    return settings.model_copy(update={"bucket_mb": math.inf, "priority": False})


class GradientExchange:
    """`when_complete` is told of each step, once all its buckets are back."""

    def __init__(
        self,
        comm: Comm,
        model: Model,
        settings: ExchangeSettings,
        when_complete: Callable[[Step, Outcome], None],
    ):
        self.store = open_store(comm, settings)
        self.buckets = make_buckets(model, limit=settings.bucket_mb * 1e6)
        self._comm = comm
        self._model = model
        self._first_layers_first = settings.priority
        self._when_complete = when_complete
        self._accumulated: Array | None = None  # the gradients of this step's earlier passes
        self._travelling: dict[str, Handle] = {}  # by bucket
        self._incomplete: Step | None = None
        self._outcome = Outcome()  # of that step's buckets so far
        self.store.own_optimizer = model.optimizer
        self.store.starts = {bucket.key: bucket.part.start for bucket in self.buckets}
        for bucket in self.buckets:
            self.store.begin(bucket.key, bucket.weights, bucket.shapes)

    def accumulate(self) -> None:
        """Put the model's gradients by, to be sent with those of the step's last pass."""
        grads = self._model.grads
        if self._accumulated is None:
            self._accumulated = namespace(grads).zeros_like(grads)
            self._accumulated[...] = NO_GRADIENT
        with self._comm.work("copy", Cost(kernels=1, bytes=3 * grads.nbytes)):
            self._accumulated += grads

    def send(self, bucket: Bucket, plan: UpdatePlan) -> None:
        """Start to exchange a bucket's gradients for its new weights. It returns at once."""
        grads = bucket.grads
        update = plan.update
        correction = plan.correction()
        cost = Cost(kernels=1, bytes=2 * grads.nbytes)
        with self._comm.work("copy", cost, nbytes=grads.nbytes, key=bucket.key):
            if self._accumulated is not None:
                grads += self._accumulated[bucket.part]
                self._accumulated[bucket.part] = NO_GRADIENT
            if correction != 1:
                grads *= correction
            if plan.must_be_finite and not is_finite(grads):
                diverged(self._model, update.step, "a gradient", grads_from=bucket.first)
            if update.clip_norm and not self.store.traits.in_step:
                update = update.clipped_to(grads)
        priority = -bucket.first if self._first_layers_first else 0
        self._travelling[bucket.key] = self.store.exchange(
            bucket.key, grads, bucket.weights, update, priority
        )

    def wait_for_weights(self, step: Step) -> None:
        """Return once the next forward pass can begin. With `priority`, the first bucket is enough."""
        self._incomplete = step
        needed = self.buckets[:1] if self._first_layers_first else self.buckets
        for bucket in needed:
            self.wait_for(bucket)

    def wait_for(self, bucket: Bucket) -> None:
        handle = self._travelling.pop(bucket.key, None)
        if handle is None:
            return
        if handle.done:
            outcome = handle.wait()
        else:
            with self._comm.work("wait", key=bucket.key):
                outcome = handle.wait()
        self._outcome.include(outcome)

    def complete_if_back(self) -> None:
        """Without `priority`, all buckets are back by the end of their step."""
        if not self._travelling:
            self.complete()

    def complete(self) -> None:
        """Wait for whatever is still under way of the last step."""
        step = self._incomplete
        if step is None:
            return
        for bucket in self.buckets:
            self.wait_for(bucket)
        outcome = self._outcome
        self._incomplete = None
        self._outcome = Outcome()
        self._when_complete(step, outcome)

    def agree_on_weights(self) -> None:
        """At the end of training, give every worker the same ones."""
        self.store.agree({bucket.key: bucket.weights for bucket in self.buckets})
