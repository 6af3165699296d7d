"""Layers one after another: the blueprint that a user writes, and the blocks that a rank makes of it."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit.config.limits import MOST_LAYERS, check_size
from labkit.cost import Cost
from labkit.device import Array, Phantom, Shape, beside, namespace
from labkit.errors import ConfigError
from labkit.nn.block import Block
from labkit.nn.block_model import BlockBlueprint, BlockOptions, weights_dtype
from labkit.nn.layers import Layer, cross_entropy, run_back_in_reverse, run_in_order, size_in_order
from labkit.nn.model import LayerInfo, Pass
from labkit.nn.precision import BFLOAT16_BITS, narrow, wide
from labkit.nn.score import Score, with_accuracy
from labkit.nn.sizes_only import SizesOnlyBlueprint
from labkit.nn.weights import Weights

_MOST_FEATURES = 1 << 18  # in a validation batch
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 512


class Sequential(BlockBlueprint):
    """A model that applies these layers in order, and is trained with softmax and cross-entropy.

    It works out each layer's input size from the data.
    """

    def __init__(self, *layers: Layer, name: str = ""):
        if not layers or not all(isinstance(layer, Layer) for layer in layers):
            raise ConfigError("Sequential takes one or more layers of labkit.nn, such as Dense(64), ReLU().")
        # The limit is on layers with parameters, each of which may have a few others after it.
        check_size("The number of layers in a Sequential", len(layers), 4 * MOST_LAYERS)
        self._layers = layers
        self._name = name or f"Sequential{layers}"

    def __repr__(self) -> str:
        return self._name

    def blocks(self, shape: Shape, classes: int, options: BlockOptions) -> list[Block]:
        """A block is a layer with parameters, and those after it that have none."""
        groups: list[list[Layer]] = [[]]
        for layer in self._sized(shape, classes):
            if _with_parameters([layer]) and _with_parameters(groups[-1]):
                groups.append([])
            groups[-1].append(layer)
        first, *others = groups
        blocks = [LayerBlock(first, options.dtype, _with_channel(shape))]
        return [*blocks, *(LayerBlock(group, options.dtype) for group in others), SoftmaxLoss()]

    def sizes_only(self, shape: Shape, classes: int) -> BlockBlueprint:
        return SizesOnlyBlueprint(self.describe(shape, classes))

    def validation_batch(self, shape: Shape) -> int:
        return int(np.clip(_MOST_FEATURES // math.prod(shape), _SMALLEST_BATCH, _LARGEST_BATCH))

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
        for number, leaf in enumerate(_leaves(layers)):
            leaf.number = number
        # Within a `Residual` even the first layer must return its `dx`, to be added to the shortcut's.
        trained[0].first = any(layer is trained[0] for layer in layers)
        return layers


class LayerBlock(Block):
    """A few layers as one block. Each pass runs copies of them, and those are what it saves.

    The model's first block is given the `input_shape` of a sample.
    """

    def __init__(self, stack: list[Layer], dtype: str, input_shape: Shape | None = None):
        self.layers = describe_layers(stack)
        self._stack = stack
        self._dtype = dtype
        self._input_shape = input_shape

    def forward(self, weights: Weights, x: Array, run: Pass) -> tuple[Array, Any]:
        stack = [layer.for_one_pass() for layer in self._stack]
        for leaf in _leaves(stack):
            leaf.training = run.purpose == "train"
            leaf.is_repeat = run.is_repeat
            leaf.entropy = (*run.entropy, leaf.number)  # so that no two layers draw the same numbers
        _lend(weights, stack)
        if self._input_shape:
            inputs = beside(weights.as_stored(next(iter(self.layers[0].tensors))), run.batch[0])
            x = narrow(inputs.reshape(len(inputs), *self._input_shape), weights.dtype)
        y = run_in_order(stack, _for_layers(x))
        _take_back(stack)
        counted = Phantom(len(x) * sum(layer.saved for layer in self.layers), weights.dtype)
        return narrow(y, weights.dtype), (stack, counted)

    def backward(self, weights: Weights, saved: Any, dy: Array) -> Array:
        stack, _ = saved
        _lend(weights, stack)
        for layer in _with_parameters(stack):
            layer.grads = {each: weights.gradient_to_fill(f"{layer.name}.{each}") for each in layer.shapes}
        dx = run_back_in_reverse(stack, _for_layers(dy))
        return None if self._input_shape else narrow(dx, weights.dtype)

    def initial_weights(self, rng: np.random.Generator, example: Array) -> Iterator[tuple[str, Array]]:
        self.buffers = {}
        for layer in _with_parameters(self._stack):
            zeros = namespace(example).zeros
            params = {each: zeros(shape, weights_dtype(self._dtype)) for each, shape in layer.shapes.items()}
            layer.params = params
            layer.initialize(rng)
            layer.params = {}
            self.buffers |= {f"{layer.name}.{name}": x for name, x in getattr(layer, "buffers", {}).items()}
            yield from ((f"{layer.name}.{each}", values) for each, values in params.items())


class SoftmaxLoss(Block):
    is_body = False

    def forward(self, weights: Weights, scores: Array, run: Pass) -> tuple[Any, Any]:
        if run.purpose == "predict":
            return _for_layers(scores), None
        scores, labels = wide(scores), beside(scores, run.batch[1])
        loss, dscores = cross_entropy(scores, labels)
        if run.purpose == "score":
            return with_accuracy(Score(float(loss), len(labels)), scores, labels, run.top_k), None
        return loss, dscores

    def backward(self, weights: Weights, dscores: Array, scale: float) -> Array:
        return narrow(dscores * scale, weights.dtype)


def _for_layers(x: Array) -> Array:
    """They know float16, but not bfloat16's bits."""
    return wide(x) if x.dtype == BFLOAT16_BITS else x


def _lend(weights: Weights, stack: list[Layer]) -> None:
    for layer in _with_parameters(stack):
        layer.params = {each: _for_layers(weights.as_stored(f"{layer.name}.{each}")) for each in layer.shapes}


def _take_back(stack: list[Layer]) -> None:
    """Or a saved copy would keep weights alive that were only gathered for this pass."""
    for layer in _with_parameters(stack):
        layer.params = {}


def _with_channel(shape: Shape) -> Shape:
    """Samples of two dimensions are grey images, which get a channel axis."""
    return (1, *shape) if len(shape) == 2 else shape


def _leaves(layers: list[Layer]) -> list[Layer]:
    return [leaf for layer in layers for leaf in layer.leaves()]


def _with_parameters(layers: list[Layer]) -> list[Layer]:
    return [leaf for leaf in _leaves(layers) if leaf.shapes]


def describe_layers(layers: list[Layer]) -> list[LayerInfo]:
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
        shortcuts = Cost(values=2 * sum(leaf.summed for leaf in group))
        forward = sum((leaf.cost() for leaf in group), shortcuts)
        backward = forward + forward  # two products for each of forward's: one for dW, and one for dx
        # A GPU's library keeps each layer's input, and works a ReLU in place.
        described.append(LayerInfo(owner.name, tensors, forward, backward, owner.inputs, group[-1].outputs))
    return described
