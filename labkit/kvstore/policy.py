"""A server's rules: when to update, with what, and whom to answer. `policies` has the built-in ones."""

from typing import Self

from labkit.config.groups import ExchangeSettings
from labkit.errors import ConfigError
from labkit.kvstore.push import Push
from labkit.kvstore.shard import Shard
from labkit.kvstore.traits import Traits


class ServerPolicy:
    """The rules by which a parameter server updates its weights and answers its workers.

    Subclass it, define `on_push`, and pass an instance as `kvstore=`. Each shard of the weights gets its own
    copy of the policy, and checkpoints save what that copy keeps on `self`. docs/servers.md describes a
    `shard` and a `push`.
    """

    traits = Traits(
        has_servers=True,
        in_step=False,
        waits_for_others="at times",
        takes_compression="any",
        takes_rows=True,
        takes_non_finite=True,
        own_settings=frozenset({"servers", "placement", "priority", "async_scale"}),
    )
    """What labkit needs to know about the policy. To change one, use `ServerPolicy.traits.but(...)`."""

    synchronous = False
    """Set this to True to have all workers take each step together.

    The policy is then told of a step's pushes in rank order. Once it has dealt with them all, every worker
    gets the same weights.
    """

    @classmethod
    def from_settings(cls, settings: ExchangeSettings) -> Self:
        """Make a built-in policy from the run's settings. A class of your own does not need this."""
        return cls()

    def on_push(self, shard: Shard, push: Push) -> None:
        """The server calls this when a worker's gradient, the `push`, has arrived.

        The push stays in `shard.pending` until you update with it, take it or drop it.
        """
        raise NotImplementedError

    def on_finish(self, shard: Shard, rank: int) -> None:
        """The server calls this when the worker `rank` will push no more, and has left `shard.workers`."""

    def may_answer(self, shard: Shard, push: Push) -> bool:
        """Return whether the worker that sent this push may have the weights now. Until then, it waits.

        By default, it may have them as soon as its push is no longer pending.
        """
        return not push.is_pending


def traits_of_policy(policy: ServerPolicy | type[ServerPolicy]) -> Traits:
    traits = policy.traits
    if not (isinstance(traits, Traits) and traits.has_servers):
        raise ConfigError("kvstore: a ServerPolicy's traits should be labkit.ServerPolicy.traits.but(...).")
    if not (policy.synchronous or traits.in_step):
        return traits
    reads = traits.own_settings - {"async_scale"}
    return traits.but(in_step=True, waits_for_others="each step", catches_up=False, own_settings=reads)
