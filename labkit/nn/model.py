"""What the training loop asks of a model, whatever it is made of."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from numpy.typing import DTypeLike

from labkit.device import Allocator, Array, Cost, Shape

Hook = Callable[[int], None]  # takes a layer's position in `Model.layers`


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

    def __init__(self, layers: Sequence[LayerInfo], empty: Allocator, dtype: DTypeLike):
        self.layers = layers
        self.buffers: dict[str, Array] = {}  # what it keeps that no gradient changes, such as running means
        self.entropy: tuple[int, ...] = (0,)  # the loop sets it anew for each pass, to seed dropout
        self.on_greenlet = False  # true on the virtual clock, where a hook may switch to another rank
        self.offsets = [0, *accumulate(layer.size for layer in layers)]  # each layer's start, then the end
        size = self.offsets[-1]
        self.weights = empty(size, dtype)
        self.grads = empty(size, dtype)
        self.weights[...] = 0
        self.grads[...] = 0

    def named(self, flat: Array) -> dict[str, Array]:
        """Views of an array laid out like `weights`, by parameter name."""
        return dict(parameter_views(self.layers, flat))

    @abstractmethod
    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        """Return the sum of the batch's losses. `need(i)` is called before layer i's weights are read."""

    @abstractmethod
    def backward(self, ready: Hook, scale: float) -> None:
        """Fill `grads` with `scale` times the gradient of that sum, last layer first.

        `ready(i)` is called once layer i's gradient is complete and its weights will not be read again.
        """

    @abstractmethod
    def predict(self, x: Array) -> Array:
        """Scores of shape (samples, classes)."""

    def loss_of(self, outputs: Array, targets: Array) -> float:
        """The summed loss of what `predict` gave. Only a model that can learn numbers needs it."""
        raise NotImplementedError

    def export(self) -> Iterator[tuple[str, Array]]:
        """The parameters and buffers by name, which become `run.weights`."""
        yield from parameter_views(self.layers, self.weights)
        yield from self.buffers.items()

    def export_sources(self) -> dict[str, str]:
        """For each name that `export` gives, where a checkpoint has its values."""
        sources = {name: f"weights/{name}" for layer in self.layers for name in layer.tensors}
        return sources | {name: f"buffers/{name}" for name in self.buffers}

    def frozen(self) -> dict[str, Array]:
        """What `export` gives that is neither trained nor a buffer, on the host."""
        return {}

    def overflowing_layer(self, x: Array) -> str | None:
        """The name of the first layer whose output for `x` is not finite, if the model can tell."""
        return None


class Blueprint(ABC):
    """A model as the user gave it, before it is sized to any data. Each rank gets it and builds a `Model`."""

    @abstractmethod
    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        """Its layers, for samples of this shape."""

    @abstractmethod
    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        """Make one rank's model, with `empty` to allocate its arrays. One seed gives all the same weights."""
