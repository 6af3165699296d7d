"""Layers. Shapes leave out the batch; `x` and `dx` have it first. `dy` is the loss's gradient at the output.

Half-precision arrays are widened for each product and narrowed after it, as a GPU's matrix units do.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from labkit.device import Array, Shape, namespace
from labkit.errors import ConfigError


class Layer:
    kind: ClassVar[str]  # the stem of its name, as in "dense1"
    flops: float = 0.0  # of one sample's forward pass
    first = False  # no layer before it has parameters, so nobody needs its `dx`

    training = True
    entropy: tuple[int, ...] = ()  # seeds this pass's randomness
    name = ""
    need: Callable[[], None] | None = None  # the model's hooks, if the layer has parameters
    ready: Callable[[], None] | None = None

    shapes: dict[str, Shape]  # of its parameters
    params: dict[str, Array]
    grads: dict[str, Array]

    def size_to(self, shape: Shape, classes: int) -> Shape:
        """Work out `shapes` and `flops` for inputs of this shape, and return the shape of the output."""
        self.shapes = {}
        return shape

    def leaves(self) -> Iterator["Layer"]:
        yield self

    def initialize(self, rng: np.random.Generator) -> None:
        """He's initialisation, which keeps the activations' variance through a ReLU. Biases stay zero."""
        if "weight" in self.shapes:
            shape = self.shapes["weight"]
            values = rng.standard_normal(shape, "float32") * math.sqrt(2 / math.prod(shape[1:]))
            self.params["weight"][...] = namespace(self.params["weight"]).asarray(values)

    def run(self, x: Array) -> Array:
        if self.need:
            self.need()
        return self.forward(x)

    def run_back(self, dy: Array) -> Array:
        dx = self.backward(dy)
        if self.ready:
            self.ready()
        return dx

    def forward(self, x: Array) -> Array:
        raise NotImplementedError

    def backward(self, dy: Array) -> Array:
        """Write `grads`, and return `dx`."""
        raise NotImplementedError


def wide(x: Array) -> Array:
    return x.astype("float32") if x.dtype.itemsize == 2 else x


def check_sizes(layer: Layer, least: int = 1, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < least:
            raise ConfigError(
                f"{type(layer).__name__} needs {name} to be a whole number from {least} up: got {size!r}."
            )


@dataclass
class Dense(Layer):
    """y = x·Wᵀ + b, on each sample flattened. With no `units`, there is one for each class."""

    kind = "dense"
    units: int | None = None

    def __post_init__(self) -> None:
        check_sizes(self, units=1 if self.units is None else self.units)

    def size_to(self, shape: Shape, classes: int) -> Shape:
        units, self._inputs = int(self.units or classes), math.prod(shape)
        self.shapes = {"weight": (units, self._inputs), "bias": (units,)}
        self.flops = 2 * units * self._inputs
        return (units,)

    def forward(self, x: Array) -> Array:
        # With a sample in each column, OpenBLAS makes these products a fifth faster.
        columns = namespace(x).ascontiguousarray(wide(x).reshape(len(x), self._inputs).T)
        self._shape, self._x = x.shape, columns.T
        y = (wide(self.params["weight"]) @ columns).T  # (batch, units)
        y += self.params["bias"]
        return y.astype(x.dtype, copy=False)

    def backward(self, dy: Array) -> Array:
        dtype, dy = dy.dtype, wide(dy)
        if dy.dtype == dtype:
            namespace(dy).matmul(dy.T, self._x, out=self.grads["weight"])  # (units, inputs)
        else:
            self.grads["weight"][...] = dy.T @ self._x
        self.grads["bias"][...] = dy.sum(axis=0)
        if self.first:
            return None
        return (wide(self.params["weight"]).T @ dy.T).T.reshape(self._shape).astype(dtype, copy=False)


@dataclass
class ReLU(Layer):
    """y = max(x, 0)."""

    kind = "relu"

    def forward(self, x: Array) -> Array:
        self._passed = x > 0
        return namespace(x).maximum(x, 0)

    def backward(self, dy: Array) -> Array:
        return dy * self._passed


@dataclass
class Dropout(Layer):
    """In training, zero a share `rate` of the values, and scale the rest up to keep their mean."""

    kind = "dropout"
    rate: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ConfigError(f"Dropout needs a rate of at least 0 and below 1: got {self.rate!r}.")

    def forward(self, x: Array) -> Array:
        if not self.training:
            return x
        kept = np.random.default_rng(self.entropy).random(x.shape, "float32") >= self.rate  # on the host
        self._mask = namespace(x).asarray(kept.astype(x.dtype) / (1 - self.rate))
        return x * self._mask

    def backward(self, dy: Array) -> Array:
        return dy * self._mask


def cross_entropy(scores: Array, labels: Array) -> tuple[float, Array]:
    """The summed loss of a softmax over `scores`, and its gradient with respect to them."""
    xp, scores = namespace(scores), wide(scores)
    shifted = scores - scores.max(axis=1, keepdims=True)  # (batch, classes)
    log_p = shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
    right = xp.arange(len(labels)), labels
    dscores = xp.exp(log_p)
    dscores[right] -= 1
    return -float(log_p[right].sum()), dscores  # on a GPU, `float` synchronises
