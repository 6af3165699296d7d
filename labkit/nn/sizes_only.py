"""A model that is only layer sizes and costs, for questions about speed that need no real gradients.

Users make one with `labkit.Profile`.
"""

import math
from dataclasses import replace

from numpy.typing import DTypeLike

from labkit.device import Allocator, Array, Cost, Shape
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model
from labkit.nn.score import Score

_BYTES = 4  # of a parameter, for `megabytes`


class SizesOnlyBlueprint(Blueprint):
    def __init__(self, layers: list[LayerInfo]):
        self._layers = layers

    @property
    def parameters(self) -> int:
        return sum(layer.size for layer in self._layers)

    @property
    def megabytes(self) -> float:
        return self.parameters * _BYTES / 1e6

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return self._layers

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return _SizesOnlyModel(self._layers, empty, dtype)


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


class _SizesOnlyModel(Model):
    """It calls the hooks and computes nothing. The training loop waits out each layer's cost."""

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        for position in range(len(self.layers)):
            need(position)
        return math.nan

    def backward(self, ready: Hook, scale: float) -> None:
        for position in reversed(range(len(self.layers))):
            ready(position)

    def score(self, batch: tuple[Array, Array], top_k: int) -> Score:
        raise TypeError("A Profile has no weights to predict with.")
