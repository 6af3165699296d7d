"""A model that is only layer sizes and costs, for questions about speed that need no real gradients.

Users make one with `labkit.Profile`.
"""

import math
from dataclasses import replace
from typing import Any

from labkit.cost import Cost
from labkit.device import Array, Phantom, Shape
from labkit.nn.block import Block
from labkit.nn.block_model import BlockBlueprint, BlockOptions
from labkit.nn.model import LayerInfo, Pass
from labkit.nn.transformer.blueprint import Transformer
from labkit.nn.weights import Weights

_BYTES = 4  # of a parameter, for `megabytes`


class SizesOnlyBlueprint(BlockBlueprint):
    """A chain of these layers; or, for a `transformer`, its own blocks over phantom arrays."""

    def __init__(self, layers: list[LayerInfo], transformer: Transformer | None = None):
        self._transformer = transformer
        self._layers = layers

    @classmethod
    def of(cls, transformer: Transformer) -> "SizesOnlyBlueprint":
        return SizesOnlyBlueprint(transformer.describe((), 0), transformer.sizes_only((), 0))

    @property
    def parameters(self) -> int:
        """How many parameters the model has."""
        return sum(layer.size for layer in self._layers)

    @property
    def megabytes(self) -> float:
        """The size of those parameters in float32, in millions of bytes."""
        return self.parameters * _BYTES / 1e6

    def blocks(self, shape: Shape, classes: int, options: BlockOptions) -> list[Block]:
        if self._transformer:
            return self._transformer.blocks(shape, classes, options)
        return [*map(_SizesOnlyBlock, self._layers), _NoLoss(self._layers[-1].outputs)]


def equal_layers(count: int) -> list[LayerInfo]:
    """Each has one parameter, and a backward pass that takes twice its forward one."""
    names = [f"layer{number}" for number in range(1, count + 1)]
    return [LayerInfo(name, {f"{name}.weight": (1,)}, Cost(flops=1), Cost(flops=2)) for name in names]


def resized(layers: list[LayerInfo], megabytes: float) -> list[LayerInfo]:
    """Scale every layer alike, to this total."""
    factor = megabytes * 1e6 / _BYTES / sum(layer.size for layer in layers)
    scaled = []
    for layer in layers:
        size = max(1, round(layer.size * factor))
        scaled.append(replace(layer, tensors={f"{layer.name}.weight": (size,)}))
    return scaled


def timed(layers: list[LayerInfo], seconds: float) -> list[LayerInfo]:
    """Share one sample's time among the layers, by their FLOPs."""
    per_flop = seconds / sum(layer.forward.flops + layer.backward.flops for layer in layers)
    return [
        replace(
            layer,
            forward=Cost(seconds=layer.forward.flops * per_flop),
            backward=Cost(seconds=layer.backward.flops * per_flop),
        )
        for layer in layers
    ]


class _SizesOnlyBlock(Block):
    """It computes nothing. The training loop waits out its layer's cost."""

    def __init__(self, layer: LayerInfo):
        self.layers = [layer]

    def forward(self, weights: Weights, x: Array, run: Pass) -> tuple[Array, Any]:
        (layer,) = self.layers
        saved = Phantom(run.samples * layer.saved, weights.dtype)
        return Phantom(run.samples * layer.outputs, weights.dtype), (saved, 0 if x is None else x.size)

    def backward(self, weights: Weights, saved: Any, dy: Array) -> Array:
        _, inputs = saved
        return Phantom(inputs, weights.dtype)


class _NoLoss(Block):
    is_body = False

    def __init__(self, classes: int):
        self._classes = classes

    def forward(self, weights: Weights, x: Array, run: Pass) -> tuple[float, Any]:
        return math.nan, Phantom(run.samples * self._classes, "float32")

    def backward(self, weights: Weights, saved: Any, scale: float) -> Array:
        return saved.astype(weights.dtype)
