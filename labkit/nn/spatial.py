"""The layers of image models. A sample is (channels, height, width)."""

import copy
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from labkit.device import Array, Shape, namespace
from labkit.errors import ConfigError
from labkit.nn.layers import Layer, check_sizes, wide


class _Windowed(Layer):
    """A layer that slides a square window over each image."""

    kernel: int
    stride: int
    padding: int

    def __post_init__(self) -> None:
        check_sizes(self, kernel=self.kernel, stride=self.stride)
        check_sizes(self, least=0, padding=self.padding)

    def _place_windows(self, shape: Shape) -> Shape:
        self._positions = tuple((n + 2 * self.padding - self.kernel) // self.stride + 1 for n in shape[1:])
        if len(shape) != 3 or min(self._positions) < 1:
            raise ConfigError(f"model: {self} is given samples of shape {shape}, and needs larger images.")
        return self._positions

    def _padded(self, x: Array, fill: float) -> Array:
        p = self.padding
        padded = namespace(x).empty((*x.shape[:2], x.shape[2] + 2 * p, x.shape[3] + 2 * p), x.dtype)
        padded[...] = fill
        self._inside(padded)[...] = x
        return padded

    def _inside(self, padded: Array) -> Array:
        p = self.padding
        return padded[:, :, p : padded.shape[2] - p, p : padded.shape[3] - p]

    def _taps(self, padded: Array) -> Iterator[Array]:
        """For each place in the window, a view of what lies there in every window."""
        (rows, columns), s = self._positions, self.stride
        for i, j in itertools.product(range(self.kernel), repeat=2):
            yield padded[:, :, i : i + s * rows : s, j : j + s * columns : s]


@dataclass
class Conv(_Windowed):
    """A convolution, as one matrix product: each window is laid out as a column."""

    kind = "conv"
    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 0
    bias: bool = True

    def size_to(self, shape: Shape, classes: int) -> Shape:
        check_sizes(self, channels=self.channels)
        positions, weight = self._place_windows(shape), (self.channels, shape[0], self.kernel, self.kernel)
        self.shapes = {"weight": weight} | ({"bias": (self.channels,)} if self.bias else {})
        self.flops = 2 * math.prod(weight) * math.prod(positions)
        return (self.channels, *positions)

    def forward(self, x: Array) -> Array:
        padded = self._padded(wide(x).transpose(1, 0, 2, 3), 0)  # (inputs, batch, height, width)
        columns = namespace(x).empty((len(padded), self.kernel**2, len(x), *self._positions), padded.dtype)
        for place, tap in enumerate(self._taps(padded)):
            columns[:, place] = tap
        self._padded_shape, self._columns = padded.shape, columns.reshape(len(padded) * self.kernel**2, -1)
        y = wide(self.params["weight"]).reshape(self.channels, -1) @ self._columns  # (channels, windows)
        if self.bias:
            y += self.params["bias"][:, None]
        return (
            y.reshape(self.channels, len(x), *self._positions)
            .transpose(1, 0, 2, 3)
            .astype(x.dtype, copy=False)
        )

    def backward(self, dy: Array) -> Array:
        flat = wide(dy).transpose(1, 0, 2, 3).reshape(self.channels, -1)
        self.grads["weight"][...] = (flat @ self._columns.T).reshape(self.shapes["weight"])
        if self.bias:
            self.grads["bias"][...] = flat.sum(axis=1)
        if self.first:
            return None
        dcolumns = wide(self.params["weight"]).reshape(self.channels, -1).T @ flat
        dcolumns = dcolumns.reshape(-1, self.kernel**2, len(dy), *self._positions)
        dpadded = namespace(dy).zeros(self._padded_shape, flat.dtype)
        for place, tap in enumerate(self._taps(dpadded)):  # windows overlap, so their gradients add up
            tap += dcolumns[:, place]
        return self._inside(dpadded).transpose(1, 0, 2, 3).astype(dy.dtype, copy=False)


@dataclass
class MaxPool(_Windowed):
    """The largest value of each window. The gradient goes to the first place that has it."""

    kind = "pool"
    kernel: int = 2
    stride: int = 2
    padding: int = 0

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {}
        return (shape[0], *self._place_windows(shape))

    def forward(self, x: Array) -> Array:
        self._x = self._padded(x, -math.inf) if self.padding else x
        self._y, *others = self._taps(self._x)
        for tap in others:
            self._y = namespace(x).maximum(self._y, tap)
        return self._y

    def backward(self, dy: Array) -> Array:
        dx, unclaimed = namespace(dy).zeros_like(self._x), dy.copy()
        for tap, dtap in zip(self._taps(self._x), self._taps(dx), strict=True):
            claimed = unclaimed * (tap == self._y)
            dtap += claimed
            unclaimed -= claimed
        return self._inside(dx)


@dataclass
class GlobalAvgPool(Layer):
    """Each channel's mean."""

    kind = "pool"

    def size_to(self, shape: Shape, classes: int) -> Shape:
        if len(shape) != 3:
            raise ConfigError(f"model: GlobalAvgPool is given samples of shape {shape}, and needs images.")
        self.shapes, self._image = {}, shape[1:]
        return shape[:1]

    def forward(self, x: Array) -> Array:
        return wide(x).mean(axis=(2, 3)).astype(x.dtype, copy=False)

    def backward(self, dy: Array) -> Array:
        dx = namespace(dy).empty((*dy.shape, *self._image), dy.dtype)
        dx[...] = dy[:, :, None, None] / math.prod(self._image)
        return dx


@dataclass
class BatchNorm(Layer):
    """Standardise each channel over this worker's own batch, then scale and shift it.

    Running means of the statistics take the batch's place in validation. Ioffe and Szegedy (2015).
    """

    kind = "norm"
    momentum: float = 0.1
    epsilon: float = 1e-5

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {"weight": shape[:1], "bias": shape[:1]}
        self.flops = 4 * math.prod(shape)
        self._axes, self._spread = (0, *range(2, len(shape) + 1)), (-1, *[1] * (len(shape) - 1))
        return shape

    def initialize(self, rng: np.random.Generator) -> None:
        self.params["weight"][...] = 1
        zeros = namespace(self.params["bias"]).zeros(self.shapes["bias"], wide(self.params["bias"]).dtype)
        self.buffers = {"running_mean": zeros, "running_var": zeros + 1}

    def forward(self, x: Array) -> Array:
        dtype, x = x.dtype, wide(x)
        mean, variance = self.buffers["running_mean"], self.buffers["running_var"]
        if self.training:
            n, (running_mean, running_var) = x.size // x.shape[1], (mean, variance)
            mean = x.mean(axis=self._axes)
            deviation = x - mean.reshape(self._spread)
            variance = (deviation * deviation).mean(axis=self._axes)
            running_mean += self.momentum * (mean - running_mean)
            running_var += self.momentum * (variance * n / max(n - 1, 1) - running_var)
        self._scale = 1 / namespace(x).sqrt(variance + self.epsilon).reshape(self._spread)
        self._z = (x - mean.reshape(self._spread)) * self._scale
        y = self._z * self.params["weight"].reshape(self._spread) + self.params["bias"].reshape(self._spread)
        return y.astype(dtype, copy=False)

    def backward(self, dy: Array) -> Array:
        dtype, dy, n = dy.dtype, wide(dy), dy.size // dy.shape[1]
        dweight, dbias = (dy * self._z).sum(axis=self._axes), dy.sum(axis=self._axes)
        self.grads["weight"][...], self.grads["bias"][...] = dweight, dbias
        # Every sample also moves the batch's mean and variance, and so all the others.
        through_batch = (dbias.reshape(self._spread) + self._z * dweight.reshape(self._spread)) / n
        dx = (dy - through_batch) * (self._scale * self.params["weight"].reshape(self._spread))
        return dx.astype(dtype, copy=False)


@dataclass
class Residual(Layer):
    """y = body(x) + shortcut(x); an empty shortcut passes x on."""

    kind = "residual"
    body: Sequence[Layer]
    shortcut: Sequence[Layer] = ()

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes, outputs = {}, []
        self.body, self.shortcut = ([*map(copy.deepcopy, branch)] for branch in (self.body, self.shortcut))
        for branch in (self.body, self.shortcut):
            outputs.append(shape)
            for layer in branch:
                outputs[-1] = layer.size_to(outputs[-1], classes)
        if outputs[0] != outputs[1]:
            raise ConfigError(f"model: a Residual's body gives {outputs[0]}, but its shortcut {outputs[1]}.")
        return outputs[0]

    def leaves(self) -> Iterator[Layer]:
        for layer in (*self.body, *self.shortcut):
            yield from layer.leaves()

    def forward(self, x: Array) -> Array:
        y = passed = x
        for layer in self.body:
            y = layer.run(y)
        for layer in self.shortcut:
            passed = layer.run(passed)
        return y + passed

    def backward(self, dy: Array) -> Array:
        dx = dpassed = dy
        for layer in reversed(self.shortcut):
            dpassed = layer.run_back(dpassed)
        for layer in reversed(self.body):
            dx = layer.run_back(dx)
        return dx + dpassed
