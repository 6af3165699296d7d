"""The exchange under `zero2` and `fsdp`. Backward has summed the gradients, so only the update is left."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from labkit.config.groups import ExchangeSettings
from labkit.kvstore.store import Outcome
from labkit.nn.model import Model
from labkit.parallel.mesh import Mesh
from labkit.parallel.sharding import ShardedParameters
from labkit.training.buckets import Bucket, make_buckets
from labkit.training.exchange import GradientExchange
from labkit.training.progress import Step
from labkit.training.updates import UpdatePlan


class ShardedExchange(GradientExchange):
    """Each bucket is this worker's shard of one layer, and its store has only this worker in it."""

    def __init__(
        self,
        mesh: Mesh,
        model: Model,
        parameters: ShardedParameters,
        settings: ExchangeSettings,
        when_complete: Callable[[Step, Outcome], None],
    ):
        self._parameters = parameters
        pairs = zip(make_buckets(model, limit=0), parameters.shards, strict=True)
        buckets = [
            replace(
                bucket, part=shard.part, weights=shard.weights, grads=shard.grads, shapes=[shard.grads.shape]
            )
            for bucket, shard in pairs
        ]
        alone = mesh.everyone.group([mesh.everyone.rank], "shard")
        settings = settings.model_copy(update={"compression": None})  # it is the parameters that travel
        super().__init__(mesh, alone, model, settings, buckets, buckets, when_complete)

    def expect(self, layers: Iterable[int]) -> None:
        self._parameters.expect(layers)

    def leaves_early(self, bucket: Bucket) -> bool:
        return False

    def finish_update(self, step: Step, plan: UpdatePlan) -> None:
        self._parameters.finish_reducing()
        super().finish_update(step, plan)
        self._parameters.note_update()

    def _before_late_buckets(self, plan: UpdatePlan) -> None:
        """No shard may be updated until the norm of all of them is known."""
        if self._model.tied is not None:
            self._replica.sum_tied(self.buckets[self._model.tied].grads)
        if plan.update.needs_norm:
            own = sum(self._replica.own_squares(bucket.grads, bucket.part.start) for bucket in self.buckets)
            squares = np.array([self._replica.total(own)])
            self._parameters.group.allreduce(squares)
            self.store.whole_squares = lambda grads, start: float(squares[0])
