"""Trading time for memory. Chen et al., "Training Deep Nets with Sublinear Memory Cost" (2016)."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.device import Array, bytes_in
from labkit.nn.block import Block
from labkit.nn.model import LayerInfo, Pass
from labkit.nn.weights import Weights


class Recomputed(Block):
    """A block that saves only its input, and goes forward again before it goes back: a third more work."""

    def __init__(self, block: Block, count_memory: Callable[[str, int], None]):
        self.layers = [_with_second_forward(layer) for layer in block.layers]
        self.cuts = block.cuts
        self._block = block
        self._count_memory = count_memory

    def forward(self, weights: Weights, x: Array, run: Pass) -> tuple[Array, Any]:
        y, _ = self._block.forward(weights, x, run)
        return y, (x, run)

    def backward(self, weights: Weights, saved: Any, dy: Array) -> Array:
        x, run = saved
        _, saved = self._block.forward(weights, x, replace(run, is_repeat=True))
        self._count_memory("activations", bytes_in(saved))
        dx = self._block.backward(weights, saved, dy)
        self._count_memory("activations", -bytes_in(saved))
        return dx

    def initial_weights(self, rng: np.random.Generator, example: Array) -> Iterator[tuple[str, Array]]:
        yield from self._block.initial_weights(rng, example)
        self.buffers = self._block.buffers


def _with_second_forward(layer: LayerInfo) -> LayerInfo:
    backward = layer.backward + layer.forward
    share = layer.weights_share * layer.backward.amount / (backward.amount or 1)
    return replace(layer, backward=backward, weights_share=share)
