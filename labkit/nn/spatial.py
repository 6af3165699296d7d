"""The layers of image models, as shapes and FLOPs: enough for a `Profile`. Samples are (channels, h, w)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from labkit.device import Shape
from labkit.nn.layers import Layer


def _positions(shape: Shape, window: int, stride: int, padding: int) -> Shape:
    return tuple((length + 2 * padding - window) // stride + 1 for length in shape[1:])


@dataclass
class Conv(Layer):
    kind = "conv"
    channels: int
    kernel: int = 3
    stride: int = 1
    padding: int = 0
    bias: bool = True

    def size_to(self, shape: Shape, classes: int) -> Shape:
        positions = _positions(shape, self.kernel, self.stride, self.padding)
        weight = (self.channels, shape[0], self.kernel, self.kernel)
        self.shapes = {"weight": weight} | ({"bias": (self.channels,)} if self.bias else {})
        self.flops = 2 * math.prod(weight) * math.prod(positions)
        return (self.channels, *positions)


@dataclass
class MaxPool(Layer):
    kind = "pool"
    kernel: int = 2
    stride: int = 2
    padding: int = 0

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {}
        return (shape[0], *_positions(shape, self.kernel, self.stride, self.padding))


@dataclass
class GlobalAvgPool(Layer):
    kind = "pool"

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {}
        return shape[:1]


@dataclass
class BatchNorm(Layer):
    kind = "norm"

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {"weight": shape[:1], "bias": shape[:1]}
        self.flops = 4 * math.prod(shape)
        return shape


@dataclass
class Residual(Layer):
    """y = body(x) + shortcut(x); an empty shortcut passes x on."""

    kind = "residual"
    body: list[Layer]
    shortcut: list[Layer]

    def size_to(self, shape: Shape, classes: int) -> Shape:
        for branch in (self.shortcut, self.body):
            output = shape
            for layer in branch:
                output = layer.size_to(output, classes)
        return output

    def leaves(self) -> Iterator[Layer]:
        for layer in (*self.body, *self.shortcut):
            yield from layer.leaves()
