"""Layers. Shapes leave out the batch; `x` and `dx` have it first. `dy` is the loss's gradient at the output.

Half-precision arrays are widened for each product and narrowed after it, as a GPU's matrix units do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from labkit.device import Array, Shape, namespace
from labkit.errors import ConfigError


class Layer:
    kind: ClassVar[str]  # the stem of its name, as in "dense1"
    flops: float = 0.0  # of one sample's forward pass
    first = False  # no layer before it has parameters, so nobody needs its `dx`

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

    def forward(self, x: Array) -> Array:
        raise NotImplementedError

    def backward(self, dy: Array) -> Array:
        """Write `grads`, and return `dx`."""
        raise NotImplementedError


def wide(x: Array) -> Array:
    return x.astype("float32") if x.dtype.itemsize == 2 else x


def check_sizes(layer: Layer, **sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or isinstance(size, bool) or size < 1:
            raise ConfigError(
                f"{type(layer).__name__} needs {name} to be a whole number from 1 up: got {size!r}."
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
        self._shape, self._x = x.shape, wide(x).reshape(len(x), self._inputs)
        y = self._x @ wide(self.params["weight"]).T  # (batch, units)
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
        return (dy @ wide(self.params["weight"])).reshape(self._shape).astype(dtype, copy=False)


@dataclass
class ReLU(Layer):
    """y = max(x, 0)."""

    kind = "relu"

    def forward(self, x: Array) -> Array:
        self._passed = x > 0
        return namespace(x).maximum(x, 0)

    def backward(self, dy: Array) -> Array:
        return dy * self._passed


def cross_entropy(scores: Array, labels: Array) -> tuple[float, Array]:
    """The summed loss of a softmax over `scores`, and its gradient with respect to them."""
    xp, scores = namespace(scores), wide(scores)
    shifted = scores - scores.max(axis=1, keepdims=True)  # (batch, classes)
    log_p = shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
    right = xp.arange(len(labels)), labels
    dscores = xp.exp(log_p)
    dscores[right] -= 1
    return -float(log_p[right].sum()), dscores  # on a GPU, `float` synchronises
