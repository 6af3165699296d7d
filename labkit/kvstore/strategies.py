"""Stores without servers. Each is one method, run for every bucket on a lane beside the backward pass.

They use nothing that a `Strategy` of your own could not, apart from the sharding of `zero2` and `fsdp`.
"""

from typing import Any, Self

from labkit.comm.comm import Comm
from labkit.config.groups import ExchangeSettings
from labkit.device import Array
from labkit.errors import ConfigError
from labkit.kvstore.bucket import BucketOptimizer
from labkit.kvstore.traits import Traits, built_in


class Strategy:
    """A way to turn the workers' gradients into new weights, with no servers.

    Subclass it, define `exchange`, and pass an instance as `kvstore=`.
    """

    traits = Traits()
    """What labkit needs to know about how the strategy behaves, as a `labkit.kvstore.Traits`."""

    local = False
    """Set this to True if each worker trains on its own for a while. It is short for the trait `local`."""

    @classmethod
    def from_settings(cls, settings: ExchangeSettings) -> Self:
        """Make a built-in strategy from the run's settings. A class of your own does not need this."""
        return cls()

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        """Update one bucket's `weights` in place, given this worker's `grads`. Both are flat arrays.

        labkit calls this on every worker, once a step for each bucket. You may overwrite `grads`.
        `optimizer.update(weights, grads)` takes one step of the run's optimizer. `state` is a dict for this
        bucket, which lasts from step to step.
        """
        raise NotImplementedError


def declared_traits(strategy: Strategy | type[Strategy]) -> Traits:
    """A user's class may use the name `traits` for something of its own, and then it has the defaults."""
    traits = strategy.traits if isinstance(strategy.traits, Traits) else Traits()
    if traits.has_servers or not traits.in_step:
        raise ConfigError("kvstore: a Strategy has no servers, and its workers always go in step.")
    return traits.but(local=True) if strategy.local else traits


@built_in("allreduce")
class Allreduce(Strategy):
    """Every worker gets the sum of all gradients, and makes the same update."""

    traits = Traits(splits_models=True, takes_compression="any", own_settings=frozenset({"algorithm"}))

    def __init__(self, algorithm: Any = "auto"):
        self._algorithm = algorithm

    @classmethod
    def from_settings(cls, settings: ExchangeSettings) -> Self:
        return cls(settings.algorithm)

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        optimizer.collectives.allreduce(grads, self._algorithm)
        optimizer.update(weights, grads)


@built_in("zero")
class Zero(Strategy):
    """The ring allreduce with the update between its halves, where each rank has one chunk's sum.

    The traffic is the same, but each rank holds and updates only 1/N of the optimizer's state.
    Rajbhandari et al., "ZeRO: Memory Optimizations Toward Training Trillion Parameter Models" (2020).
    """

    traits = Traits(
        shards_state=True,
        splits_models=True,
        takes_compression="16-bit",
        why_not_compressed="it sums each chunk on one rank, which only fp16 and bf16 allow",
    )

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        collectives = optimizer.collectives
        my_weights = collectives.own_chunk(weights)
        my_grads = collectives.own_chunk(grads)

        collectives.reduce_scatter(grads)  # now my_grads is the sum over all ranks
        optimizer.update(my_weights, my_grads)
        collectives.allgather(weights)  # now every rank has every updated chunk


@built_in("zero2")
class Zero2(Strategy):
    """As `zero`, but a worker also keeps only its own chunk of the gradients.

    So they must be summed as soon as they are made, within the passes. `parallel/sharding.py` does that, and
    hands this only the worker's own chunks.
    """

    traits = Zero.traits.but(shards="gradients", own_settings=frozenset({"shard_size"}))

    def exchange(
        self, comm: Comm, weights: Array, grads: Array, optimizer: BucketOptimizer, state: dict[str, Any]
    ) -> None:
        optimizer.update(weights, grads)


@built_in("fsdp")
class FullySharded(Zero2):
    """A worker keeps only its own chunk of the weights too, and gathers each layer just before it is used."""

    traits = Zero2.traits.but(shards="weights")
