"""What a layer is, and the simplest ones. Each has its derivative under its forward pass.

`x` is a layer's input and `y` its output; `dx` and `dy` are the loss's gradients with respect to them.
Arrays have the batch as their first axis, and a `shape` is one sample's, without it.

Half-precision arrays are widened for each product and narrowed after it, as a GPU's matrix units do.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from labkit.config.validated import Count, Fraction, checked
from labkit.cost import Cost, Product
from labkit.device import Array, Shape, as_number, namespace
from labkit.kernels.products import matmul
from labkit.nn.model import Loss
from labkit.nn.precision import wide


class Layer:
    """A model first sizes its layers to the data, and then gives them their parameters.

    A layer keeps what `backward` needs from the last `forward` on `self`. So each pass gets a copy of it.
    """

    kind: ClassVar[str]  # the stem of its name, as in "dense1"
    reads: ClassVar[int] = 1  # how often a GPU's forward pass reads the input

    # Set by `size_to`.
    shapes: dict[str, Shape]  # of its parameters
    flops: float = 0.0  # of one sample's forward pass
    inputs = 0  # values in one sample's input
    outputs = 0
    summed = 0  # values that a shortcut then adds to its output

    # Set by the model, once.
    name = ""  # if the layer has parameters
    number = 0  # among all the model's layers
    first = False  # no layer before it has parameters, so nobody needs its `dx`

    # Set by its block before each pass.
    params: dict[str, Array]  # views of the model's weights
    grads: dict[str, Array]  # and the arrays for their gradients
    training = True
    is_repeat = False  # the pass is being recomputed
    entropy: tuple[int, ...] = ()  # seeds the pass's randomness

    def for_one_pass(self) -> "Layer":
        """A copy that shares this layer's sizes and buffers, and can keep a pass's arrays for itself."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def size_to(self, shape: Shape, classes: int) -> Shape:
        """Work out `shapes` and `flops` for inputs of this shape, and return the shape of the output."""
        self.shapes = {}
        return shape

    def cost(self) -> Cost:
        """Of one sample's forward pass. A layer with no product only streams its values through memory."""
        return Cost.of_layer([], self.reads * self.inputs + self.outputs, kernels=1, more_flops=self.flops)

    def leaves(self) -> Iterator["Layer"]:
        """The layers within this one that hold no others, in the order they run. Usually just itself."""
        yield self

    def initialize(self, rng: np.random.Generator) -> None:
        """He's initialisation, which keeps the activations' variance through a ReLU. Biases stay zero."""
        if "weight" in self.shapes:
            weight = self.params["weight"]
            inputs_per_unit = math.prod(weight.shape[1:])
            values = rng.standard_normal(weight.shape, "float32") * math.sqrt(2 / inputs_per_unit)
            weight[...] = namespace(weight).asarray(values)

    def forward(self, x: Array) -> Array:
        """Return `y`."""
        raise NotImplementedError

    def backward(self, dy: Array) -> Array:
        """Write `grads`, and return `dx`."""
        raise NotImplementedError

    def _check(self, **annotations: object) -> None:
        """Raise `ConfigError` unless each of the named arguments is of its type."""
        for argument, annotation in annotations.items():
            checked(f"{type(self).__name__}: {argument}", getattr(self, argument), annotation)


def size_in_order(layers: Sequence[Layer], shape: Shape, classes: int) -> Shape:
    """Size each layer to the output of the one before, and return the shape of the last one's."""
    for layer in layers:
        layer.inputs = math.prod(shape)
        shape = layer.size_to(shape, classes)
        layer.outputs = math.prod(shape)
    return shape


def run_in_order(layers: Sequence[Layer], x: Array) -> Array:
    for layer in layers:
        x = layer.forward(x)
    return x


def run_back_in_reverse(layers: Sequence[Layer], dy: Array) -> Array:
    """The chain rule: each layer's `dx` is the `dy` of the layer before it."""
    for layer in reversed(layers):
        dy = layer.backward(dy)
        if layer.first:
            break
    return dy


@dataclass
class Dense(Layer):
    """A fully connected layer, y = x·Wᵀ + b, with so many `units` of output.

    It flattens each sample first. If you give no `units`, it has one for each class.
    """

    kind = "dense"
    units: int | None = None

    def __post_init__(self) -> None:
        self._check(units=Count | None)

    def size_to(self, shape: Shape, classes: int) -> Shape:
        units = int(self.units or classes)
        self._inputs = math.prod(shape)
        self.shapes = {"weight": (units, self._inputs), "bias": (units,)}
        self.flops = 2 * units * self._inputs  # a multiply and an add for each weight
        return (units,)

    def cost(self) -> Cost:
        return Cost.of_layer([Product.of(1, self.inputs, self.outputs)], values=0, kernels=1)

    def forward(self, x: Array) -> Array:
        self._x_shape = x.shape
        flat = wide(x).reshape(len(x), self._inputs)
        # With a sample in each column, OpenBLAS makes these products a fifth faster.
        self._columns = namespace(x).ascontiguousarray(flat.T)  # (inputs, batch)
        y = matmul(wide(self.params["weight"]), self._columns).T  # (batch, units)
        y += self.params["bias"]
        return y.astype(x.dtype, copy=False)

    def backward(self, dy: Array) -> Array:
        """dW = dyᵀ·x, db = the sum of dy over the batch, and dx = dy·W."""
        dtype = dy.dtype
        dy = wide(dy)  # (batch, units)
        x = self._columns.T  # (batch, inputs)
        if dy.dtype == dtype:  # nothing was widened, so the product can go straight to its place
            matmul(dy.T, x, out=self.grads["weight"])
        else:
            self.grads["weight"][...] = matmul(dy.T, x)
        self.grads["bias"][...] = dy.sum(axis=0)
        if self.first:
            return None
        dx = matmul(wide(self.params["weight"]).T, dy.T).T  # (batch, inputs)
        return dx.reshape(self._x_shape).astype(dtype, copy=False)


@dataclass
class ReLU(Layer):
    """The activation function y = max(x, 0), which turns negative values into zero."""

    kind = "relu"

    def forward(self, x: Array) -> Array:
        self._passed = x > 0
        return namespace(x).maximum(x, 0)

    def backward(self, dy: Array) -> Array:
        return dy * self._passed


@dataclass
class Dropout(Layer):
    """In training, set a random share `rate` of the values to zero, and scale the rest to keep the mean."""

    kind = "dropout"
    rate: float = 0.5

    def __post_init__(self) -> None:
        self._check(rate=Fraction)

    def forward(self, x: Array) -> Array:
        if not self.training:
            return x
        rng = np.random.default_rng(self.entropy)  # on the host, so that a GPU drops the same values
        kept = rng.random(x.shape, "float32") >= self.rate
        self._mask = namespace(x).asarray(kept.astype(x.dtype) / (1 - self.rate))
        return x * self._mask

    def backward(self, dy: Array) -> Array:
        return dy * self._mask


def cross_entropy(scores: Array, labels: Array) -> tuple[Loss, Array]:
    """The loss -log(softmax(scores)[label]) summed over the batch, and its gradient for the scores."""
    xp = namespace(scores)
    scores = wide(scores)  # (batch, classes)
    shifted = scores - scores.max(axis=1, keepdims=True)  # the same softmax, but `exp` cannot overflow
    log_p = shifted - xp.log(xp.exp(shifted).sum(axis=1, keepdims=True))
    samples = xp.arange(len(labels))

    dscores = xp.exp(log_p)  # each class's probability, less 1 for the right class
    dscores[samples, labels] -= 1
    return as_number(-log_p[samples, labels].sum()), dscores
