"""A stack of layers, as a blueprint and as a model."""

import copy
import math
from collections import Counter
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from labkit.device import Allocator, Array, Cost, Shape, square_norm
from labkit.errors import ConfigError
from labkit.nn.layers import Layer, cross_entropy
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model


class Sequential(Blueprint):
    """Layers applied in order, and then a softmax with cross-entropy. It sizes itself to the data."""

    def __init__(self, *layers: Layer, name: str = ""):
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise ConfigError("Sequential takes one or more layers of labkit.nn, such as Dense(64), ReLU().")
        self._layers = layers
        self._name = name or f"Sequential{layers}"

    def __repr__(self) -> str:
        return self._name

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return _describe(self._sized(shape, classes))

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return _Stack(self._sized(shape, classes), _with_channel(shape), empty, dtype, seed)

    def _sized(self, shape: Shape, classes: int) -> list[Layer]:
        layers, shape = [copy.deepcopy(layer) for layer in self._layers], _with_channel(shape)
        for layer in layers:
            shape = layer.size_to(shape, classes)
        if shape != (classes,) or not _describe(layers):
            raise ConfigError(
                f"model: it ends in the shape {shape}, for {classes} classes; end it with Dense()."
            )
        return layers


def _with_channel(shape: Shape) -> Shape:
    """Samples of two dimensions are grey images."""
    return (1, *shape) if len(shape) == 2 else shape


def _leaves(layers: list[Layer]) -> list[Layer]:
    return [leaf for layer in layers for leaf in layer.leaves()]


def _describe(layers: list[Layer]) -> list[LayerInfo]:
    owners: list[list[Layer]] = []  # each layer with parameters, and those after it that have none
    for leaf in _leaves(layers):
        if leaf.shapes:
            owners.append([leaf])
        elif owners:
            owners[-1].append(leaf)
    counts: Counter[str] = Counter()
    described = []
    for run in owners:
        counts[run[0].kind] += 1
        name = run[0].name = f"{run[0].kind}{counts[run[0].kind]}"
        tensors = {f"{name}.{tensor}": shape for tensor, shape in run[0].shapes.items()}
        forward = Cost(flops=sum(leaf.flops for leaf in run), kernels=len(run))
        # Backward makes two products for each of forward's: one for the weights, and one for the input.
        described.append(LayerInfo(name, tensors, forward, forward + forward))
    return described


class _Stack(Model):
    def __init__(self, stack: list[Layer], shape: Shape, empty: Allocator, dtype: DTypeLike, seed: int):
        super().__init__(_describe(stack), empty, dtype)
        self._stack, self._shape, self._leaves = stack, shape, _leaves(stack)
        self._need: Hook = _ignore
        self._ready: Hook = _ignore
        weights, grads, rng = self.named(self.weights), self.named(self.grads), np.random.default_rng(seed)
        trained = [layer for layer in self._leaves if layer.shapes]
        for position, layer in enumerate(trained):
            layer.params = {tensor: weights[f"{layer.name}.{tensor}"] for tensor in layer.shapes}
            layer.grads = {tensor: grads[f"{layer.name}.{tensor}"] for tensor in layer.shapes}
            layer.need = partial(lambda position: self._need(position), position)
            layer.ready = partial(lambda position: self._ready(position), position)
            layer.initialize(rng)
            self.buffers |= {f"{layer.name}.{name}": x for name, x in getattr(layer, "buffers", {}).items()}
        trained[0].first = any(layer is trained[0] for layer in stack)

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        x, labels = batch
        self._need = need
        loss, self._dscores = cross_entropy(self._scores(x, training=True), labels)
        self._need = _ignore
        return loss

    def backward(self, ready: Hook, scale: float) -> None:
        dy, self._ready = (self._dscores * scale).astype(self.weights.dtype, copy=False), ready
        for layer in reversed(self._stack):
            dy = layer.run_back(dy)
            if layer.first:
                break

    def predict(self, x: Array) -> Array:
        return self._scores(x, training=False)

    def overflowing_layer(self, x: Array) -> str | None:
        x, name = self._prepared(x), None
        for layer in self._stack:
            x = layer.run(x)
            name = next((leaf.name for leaf in layer.leaves() if leaf.shapes), name)
            if not math.isfinite(square_norm(x.reshape(-1))):
                return name
        return None

    def _scores(self, x: Array, training: bool) -> Array:
        for number, leaf in enumerate(self._leaves):
            leaf.training, leaf.entropy = training, (*self.entropy, number)
        x = self._prepared(x)
        for layer in self._stack:
            x = layer.run(x)
        return x

    def _prepared(self, x: Array) -> Array:
        return x.reshape(len(x), *self._shape).astype(self.weights.dtype, copy=False)


def _ignore(position: int) -> None:
    pass
