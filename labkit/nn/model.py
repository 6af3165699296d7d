"""What the training loop asks of a model, whatever it is made of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

from numpy.typing import DTypeLike

from labkit.device import Allocator, Array, Cost, Shape, beside
from labkit.nn.own_optimizer import OwnOptimizer
from labkit.nn.score import Score

Hook = Callable[[int], None]  # takes a layer's position in `Model.layers`

# The gradient of a parameter that a pass did not use. Adding -0.0 changes no number, not even +0.0. So a
# sum of gradients is still -0.0 exactly if no worker used the parameter, and no message need say so.
NO_GRADIENT = -0.0


@dataclass(frozen=True)
class LayerInfo:
    """A layer that has parameters.

    Its costs are for one sample. They include those of the layers without parameters that follow it.
    """

    name: str
    tensors: dict[str, Shape]  # its parameters, by their full names
    forward: Cost
    backward: Cost

    @property
    def size(self) -> int:
        """How many values its parameters have in all."""
        return sum(map(math.prod, self.tensors.values()))


def parameter_views(layers: Sequence[LayerInfo], flat: Array) -> Iterator[tuple[str, Array]]:
    """Each parameter's name, and its part of an array that holds all of them in order."""
    start = 0
    for layer in layers:
        for name, shape in layer.tensors.items():
            stop = start + math.prod(shape)
            yield name, flat[start:stop].reshape(shape)
            start = stop


class Model(ABC):
    """One rank's copy of a model.

    All its parameters are views of the one flat array `weights`, in the order of its layers, and their
    gradients are views of `grads` in the same way. So several layers can be sent as one slice, with no copy.
    """

    # A batch's loss is a mean over its samples, or over terms that each pass counts, or is a sum.
    loss_is: Literal["mean", "counted mean", "sum"] = "mean"
    needs_every_worker = False  # its passes make collectives, which a worker with no sample must join too
    needs_whole_batch = False  # its loss is of a global batch, and no mean or sum over that batch's parts
    optimizer: OwnOptimizer | None = None
    callbacks: Sequence[Callable[[Any], Any]] = ()  # the user's, if they had to be copied along with it
    generators: frozenset[str] = frozenset()  # the process's shared random generators that it draws from

    def __init__(self, layers: Sequence[LayerInfo], empty: Allocator, dtype: DTypeLike):
        self.layers = layers
        self._buffers: dict[str, Array] = {}
        # The loop sets these two anew for each pass.
        self.entropy: tuple[int, ...] = (0,)  # to seed dropout
        self.samples = 1
        self.terms = 0.0  # of the last pass, if it counts them; in units of which a usual sample has one
        self.on_greenlet = False  # true on the virtual clock, where a hook may switch to another rank
        self.offsets = [0, *accumulate(layer.size for layer in layers)]  # each layer's start, then the end
        size = self.offsets[-1]
        self.weights = empty(size, dtype)
        self.grads = empty(size, dtype)
        self.weights[...] = 0
        self.grads[...] = 0

    @property
    def buffers(self) -> dict[str, Array]:
        """What it keeps that no gradient changes, such as running means."""
        return self._buffers

    def set_buffer(self, name: str, values: Array) -> None:
        buffer = self._buffers[name]
        buffer[...] = beside(buffer, values.astype(buffer.dtype))

    def join(self, comm: Any, identical: bool) -> None:  # noqa: B027
        """Before training. `identical` says whether all workers of `comm` are to keep the same weights."""

    def on_device(self, batch: Any) -> Any:
        """A batch as its dataset gave it, moved to where the weights are."""
        inputs, labels = batch
        return beside(self.weights, inputs), beside(self.weights, labels)

    def named(self, flat: Array) -> dict[str, Array]:
        """Views of an array laid out like `weights`, by parameter name."""
        return dict(parameter_views(self.layers, flat))

    @abstractmethod
    def forward(self, batch: Any, need: Hook) -> float:
        """Return the sum of the batch's losses. `need(i)` is called before layer i's weights are read."""

    @abstractmethod
    def backward(self, ready: Hook, scale: float) -> None:
        """Fill `grads` with `scale` times the gradient of that sum, last layer first.

        `ready(i)` is called once layer i's gradient is complete and its weights will not be read again.
        """

    @abstractmethod
    def score(self, batch: Any, top_k: int) -> Score:
        """Of a validation batch. It changes nothing in the model."""

    def export(self) -> Iterator[tuple[str, Array]]:
        """The parameters and buffers by name, which become `run.weights`."""
        yield from parameter_views(self.layers, self.weights)
        yield from self.buffers.items()

    def export_sources(self) -> dict[str, str]:
        """For each name that `export` gives, where a checkpoint has its values."""
        sources = {name: f"weights/{name}" for layer in self.layers for name in layer.tensors}
        return sources | {name: f"buffers/{name}" for name in self.buffers}

    def for_callbacks(self) -> Any:
        """What the user's callbacks get as the model."""
        return dict(self.export())

    def after_callbacks(self) -> None:  # noqa: B027
        """Bring `weights` up to date with whatever they did to it."""

    def set_frozen(self, saved: dict[str, Array]) -> None:  # noqa: B027
        """The reverse of `frozen`."""

    def frozen(self) -> dict[str, Array]:
        """What `export` gives that is neither trained nor a buffer, on the host."""
        return {}

    def overflowing_layer(self, batch: Any) -> str | None:
        """The name of the first layer whose output for this batch is not finite, if the model can tell."""
        return None


class Blueprint(ABC):
    """A model as the user gave it, before it is sized to any data. Each rank gets it and builds a `Model`."""

    def build_optimizer(self) -> OwnOptimizer | None:
        """For a server, which has no model, the optimizer that a model would have."""
        return None

    @abstractmethod
    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        """Its layers, for samples of this shape."""

    @abstractmethod
    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        """Make one rank's model, with `empty` to allocate its arrays. One seed gives all the same weights."""
