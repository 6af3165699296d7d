"""A stack of layers, as a blueprint and as a model."""

import copy
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from labkit.device import Allocator, Array, Cost, Shape, square_norm
from labkit.nn.layers import Layer, cross_entropy
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model


class Network(Blueprint):
    """Layers applied in order, and then a softmax with cross-entropy. It sizes itself to the data."""

    def __init__(self, layers: Sequence[Layer], name: str):
        self._layers = list(layers)
        self._name = name

    def __repr__(self) -> str:
        return self._name

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return _describe(self._sized(shape, classes))

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return _Stack(self._sized(shape, classes), empty, dtype, seed)

    def _sized(self, shape: Shape, classes: int) -> list[Layer]:
        layers = copy.deepcopy(self._layers)
        for layer in layers:
            shape = layer.size_to(shape, classes)
        return layers


def _describe(layers: list[Layer]) -> list[LayerInfo]:
    owners: list[list[Layer]] = []  # each layer with parameters, and those after it that have none
    for leaf in (leaf for layer in layers for leaf in layer.leaves()):
        if leaf.shapes:
            owners.append([leaf])
        elif owners:
            owners[-1].append(leaf)
    counts: Counter[str] = Counter()
    described = []
    for run in owners:
        counts[run[0].kind] += 1
        name = f"{run[0].kind}{counts[run[0].kind]}"
        tensors = {f"{name}.{tensor}": shape for tensor, shape in run[0].shapes.items()}
        forward = Cost(flops=sum(leaf.flops for leaf in run), kernels=len(run))
        # Backward makes two products for each of forward's: one for the weights, and one for the input.
        described.append(LayerInfo(name, tensors, forward, forward + forward))
    return described


class _Stack(Model):
    def __init__(self, stack: list[Layer], empty: Allocator, dtype: DTypeLike, seed: int):
        super().__init__(_describe(stack), empty, dtype)
        weights, grads, rng = self.named(self.weights), self.named(self.grads), np.random.default_rng(seed)
        trained = [layer for layer in stack if layer.shapes]
        for layer, info in zip(trained, self.layers, strict=True):
            layer.params = {tensor: weights[f"{info.name}.{tensor}"] for tensor in layer.shapes}
            layer.grads = {tensor: grads[f"{info.name}.{tensor}"] for tensor in layer.shapes}
            layer.initialize(rng)
        trained[0].first = True
        self._stack = stack
        self._position = {id(layer): position for position, layer in enumerate(trained)}

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        x, labels = batch
        loss, self._dscores = cross_entropy(self._scores(x, need), labels)
        return loss

    def backward(self, ready: Hook, scale: float) -> None:
        dy = (self._dscores * scale).astype(self.weights.dtype, copy=False)
        for layer in reversed(self._stack):
            dy = layer.backward(dy)
            if layer.shapes:
                ready(self._position[id(layer)])
            if layer.first:
                break

    def predict(self, x: Array) -> Array:
        return self._scores(x, lambda position: None)

    def overflowing_layer(self, x: Array) -> str | None:
        x, name = x.astype(self.weights.dtype, copy=False), None
        for layer in self._stack:
            x = layer.forward(x)
            name = self.layers[self._position[id(layer)]].name if layer.shapes else name
            if not math.isfinite(square_norm(x.reshape(-1))):
                return name
        return None

    def _scores(self, x: Array, need: Hook) -> Array:
        x = x.astype(self.weights.dtype, copy=False)
        for layer in self._stack:
            if layer.shapes:
                need(self._position[id(layer)])
            x = layer.forward(x)
        return x
