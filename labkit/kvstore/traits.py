"""What the rest of labkit needs to know about a store. Each store declares it once, on its class."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

from labkit.config.validated import Validated


class Traits(Validated):
    """What labkit needs to know about how a store behaves. A store's class has one as `traits`.

    The defaults suit a `Strategy` that sums the workers' gradients.
    """

    has_servers: bool = False
    """Whether the store keeps its weights on parameter servers."""

    in_step: bool = True
    """Whether workers depend on each other's steps, so that they must all take the same number."""

    waits_for_others: Literal["each step", "at times", "never"] = "each step"
    """How often a slow worker holds up the rest: `"each step"`, `"at times"` or `"never"`.

    A diagnosis needs this to explain a wait.
    """

    catches_up: bool = False
    """Whether a late worker skips to the step that the others have come to.

    This is for a store with servers, where a step is over for all once any of its pushes has been used.
    """

    local: bool = False
    """Whether a worker's gradient is the mean over its own batch, so that replicas may differ.

    If not, it is this worker's part of the mean over the global batch, and is to be summed with the others.
    """

    shards_state: bool = False
    """Whether each of N workers updates only its own chunk, and so holds 1/N of the optimizer's state."""

    shards: Literal["nothing", "gradients", "weights"] = "nothing"
    """What else each of N workers holds only 1/N of: `"nothing"`, `"gradients"` or `"weights"`.

    A store that shards the weights shards the gradients too.
    """

    state_copies: int = 0
    """How many arrays as large as the weights the store keeps. They count as the optimizer's memory."""

    splits_models: bool = False
    """Whether the store can serve each part of a cut model, as it keeps only the optimizer's state."""

    takes_compression: Literal["any", "16-bit", "none"] = "none"
    """Which values of the setting `compression` the store accepts: `"any"`, `"16-bit"` or `"none"`."""

    takes_rows: bool = False
    """Whether the store can exchange only those rows of an embedding that a step has used."""

    takes_non_finite: bool = False
    """Whether the store deals with a gradient that is NaN or infinite. If not, one ends the run."""

    why_not_compressed: str = "a Strategy decides for itself what it sends"
    """The reason that labkit gives if you ask for a compression that the store does not take."""

    own_settings: frozenset[str] = frozenset()
    """Some settings apply only to some stores. These are the names of those that this store reads."""

    @property
    def sums_steps(self) -> bool:
        """Whether a push is only a part of one step's gradient, and never an update of its own."""
        return self.in_step or self.catches_up

    def but(self, **changes: Any) -> "Traits":
        """Return a copy of these traits with some of them changed."""
        return Traits(**dict(self) | changes)


STORES: dict[str, type[Any]] = {}

_Store = TypeVar("_Store", bound=type[Any])


def built_in(name: str) -> Callable[[_Store], _Store]:
    """Make a store's class known as `kvstore=name`. The command and the dashboard then offer it."""

    def register(store: _Store) -> _Store:
        STORES[name] = store
        return store

    return register
