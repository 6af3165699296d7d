"""What the rest of labkit needs to know about a store. Each store declares it once, on its class."""

from collections.abc import Callable
from typing import Literal, TypeVar


class Traits:
    """The defaults suit a `Strategy` that sums gradients, and a subclass overrides what differs."""

    has_servers = False

    in_step = True
    """Workers depend on each other's steps, so they must all take the same number."""

    waits_for_others = "each step"
    """Or "at times", or "never": how often a slow worker holds up the rest. A diagnosis needs to know."""

    local = False
    """False: a gradient is one worker's part of the global batch's mean, so the workers' are to be summed.
    True: it is the mean over the worker's own batch, and replicas may differ."""

    shards_state = False
    """Each worker updates only its own chunk of a bucket, and so holds 1/N of the optimizer's state."""

    takes_compression: Literal["any", "16-bit", "none"] = "none"

    why_not_compressed = "a Strategy decides for itself what it sends"
    """What to tell a user who asks for a compression that it does not take."""

    own_settings: frozenset[str] = frozenset()
    """Of the settings that only some stores read, those that this one does."""


STORES: dict[str, type[Traits]] = {}

_Store = TypeVar("_Store", bound=type[Traits])


def built_in(name: str) -> Callable[[_Store], _Store]:
    """Make a store's class known as `kvstore=name`. The command and the dashboard then offer it."""

    def register(store: _Store) -> _Store:
        STORES[name] = store
        return store

    return register
