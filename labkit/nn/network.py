"""Layers one after another: the blueprint that a user writes, and the model that a rank builds from it."""

import copy
import math
from collections import Counter
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from labkit.config.limits import MOST_LAYERS, check_size
from labkit.device import Allocator, Array, Cost, Shape, square_norm
from labkit.errors import ConfigError
from labkit.nn.layers import Layer, cross_entropy, run_back_in_reverse, run_in_order, size_in_order
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model
from labkit.nn.score import Score, with_accuracy


class Sequential(Blueprint):
    """Layers applied in order, and then a softmax with cross-entropy. It sizes itself to the data."""

    def __init__(self, *layers: Layer, name: str = ""):
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise ConfigError("Sequential takes one or more layers of labkit.nn, such as Dense(64), ReLU().")
        # The limit is on layers with parameters, each of which may have a few others after it.
        check_size("The number of layers in a Sequential", len(layers), 4 * MOST_LAYERS)
        self._layers = layers
        self._name = name or f"Sequential{layers}"

    def __repr__(self) -> str:
        return self._name

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return _describe(self._sized(shape, classes))

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return SequentialModel(self._sized(shape, classes), _with_channel(shape), empty, dtype, seed)

    def _sized(self, shape: Shape, classes: int) -> list[Layer]:
        """Copies of the layers, sized to this data and named."""
        layers = [copy.deepcopy(layer) for layer in self._layers]  # one by one, as a layer may be given twice
        output = size_in_order(layers, _with_channel(shape), classes)
        trained = _with_parameters(layers)
        if output != (classes,) or not trained:
            raise ConfigError(
                f"model: it ends in the shape {output}, for {classes} classes; end it with Dense()."
            )
        seen: Counter[str] = Counter()
        for layer in trained:
            seen[layer.kind] += 1
            layer.name = f"{layer.kind}{seen[layer.kind]}"
        return layers


class SequentialModel(Model):
    """One rank's copy of a `Sequential`."""

    def __init__(self, stack: list[Layer], shape: Shape, empty: Allocator, dtype: DTypeLike, seed: int):
        super().__init__(_describe(stack), empty, dtype)
        self._stack = stack
        self._leaves = _leaves(stack)
        self._shape = shape
        self._need: Hook | None = None  # the hooks of the pass that is under way
        self._ready: Hook | None = None
        self._give_layers_their_parameters(seed)

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        x, labels = batch
        self._need = need
        scores = self._scores(x, training=True)
        self._need = None
        loss, self._dscores = cross_entropy(scores, labels)
        return loss

    def backward(self, ready: Hook, scale: float) -> None:
        self._ready = ready
        dscores = (self._dscores * scale).astype(self.weights.dtype, copy=False)
        run_back_in_reverse(self._stack, dscores)

    def predict(self, x: Array) -> Array:
        """Scores of shape (samples, classes)."""
        return self._scores(x, training=False)

    def score(self, batch: tuple[Array, Array], top_k: int) -> Score:
        x, labels = batch
        outputs = self.predict(x)
        loss, _ = cross_entropy(outputs, labels)
        return with_accuracy(Score(loss, len(labels)), outputs, labels, top_k)

    def overflowing_layer(self, batch: tuple[Array, Array]) -> str | None:
        x = self._as_input(batch[0])
        name = None
        for layer in self._stack:
            x = layer.run(x)
            trained = _with_parameters([layer])
            if trained:  # a layer without parameters has no name, so the one before it is reported
                name = trained[0].name
            if not math.isfinite(square_norm(x.reshape(-1))):
                return name
        return None

    def _scores(self, x: Array, training: bool) -> Array:
        for number, leaf in enumerate(self._leaves):
            leaf.training = training
            leaf.entropy = (*self.entropy, number)  # so that no two layers draw the same numbers
        return run_in_order(self._stack, self._as_input(x))

    def _as_input(self, x: Array) -> Array:
        return x.reshape(len(x), *self._shape).astype(self.weights.dtype, copy=False)

    def _give_layers_their_parameters(self, seed: int) -> None:
        weights = self.named(self.weights)
        grads = self.named(self.grads)
        rng = np.random.default_rng(seed)
        trained = _with_parameters(self._stack)
        for position, layer in enumerate(trained):
            layer.params = {tensor: weights[f"{layer.name}.{tensor}"] for tensor in layer.shapes}
            layer.grads = {tensor: grads[f"{layer.name}.{tensor}"] for tensor in layer.shapes}
            layer.need = partial(self._call_need, position)
            layer.ready = partial(self._call_ready, position)
            layer.initialize(rng)
            for name, buffer in getattr(layer, "buffers", {}).items():
                self._buffers[f"{layer.name}.{name}"] = buffer
        # Within a `Residual` even the first layer must return its `dx`, to be added to the shortcut's.
        trained[0].first = any(layer is trained[0] for layer in self._stack)

    def _call_need(self, position: int) -> None:
        if self._need:
            self._need(position)

    def _call_ready(self, position: int) -> None:
        if self._ready:
            self._ready(position)


def _with_channel(shape: Shape) -> Shape:
    """Samples of two dimensions are grey images, which get a channel axis."""
    return (1, *shape) if len(shape) == 2 else shape


def _leaves(layers: list[Layer]) -> list[Layer]:
    return [leaf for layer in layers for leaf in layer.leaves()]


def _with_parameters(layers: list[Layer]) -> list[Layer]:
    return [leaf for leaf in _leaves(layers) if leaf.shapes]


def _describe(layers: list[Layer]) -> list[LayerInfo]:
    groups: list[list[Layer]] = []  # each is a layer with parameters, and those after it that have none
    for leaf in _leaves(layers):
        if leaf.shapes:
            groups.append([leaf])
        elif groups:
            groups[-1].append(leaf)

    described = []
    for group in groups:
        owner = group[0]
        tensors = {f"{owner.name}.{tensor}": shape for tensor, shape in owner.shapes.items()}
        forward = Cost(flops=sum(leaf.flops for leaf in group), kernels=len(group))
        backward = forward + forward  # two products for each of forward's: one for dW, and one for dx
        described.append(LayerInfo(owner.name, tensors, forward, backward))
    return described
