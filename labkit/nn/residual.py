"""A layer made of other layers, with a shortcut round them."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic import InstanceOf

from labkit.device import Array, Shape
from labkit.errors import ConfigError
from labkit.nn.layers import Layer, run_back_in_reverse, run_in_order, size_in_order

_Layers = Sequence[InstanceOf[Layer]]


@dataclass
class Residual(Layer):
    """A residual block, y = body(x) + shortcut(x), where each of the two is a list of layers.

    An empty `shortcut` passes x on as it is.
    """

    kind = "residual"
    body: Sequence[Layer]
    shortcut: Sequence[Layer] = ()

    def __post_init__(self) -> None:
        self._check(body=_Layers, shortcut=_Layers)

    def size_to(self, shape: Shape, classes: int) -> Shape:
        self.shapes = {}
        # A layer may have been given twice, and each use needs parameters of its own.
        self.body = [copy.deepcopy(layer) for layer in self.body]
        self.shortcut = [copy.deepcopy(layer) for layer in self.shortcut]
        from_body = size_in_order(self.body, shape, classes)
        from_shortcut = size_in_order(self.shortcut, shape, classes)
        if from_body != from_shortcut:
            raise ConfigError(
                f"model: a Residual's body gives {from_body}, but its shortcut {from_shortcut}."
            )
        for last in list(self.leaves())[-1:]:
            last.summed += math.prod(from_body)
        return from_body

    def for_one_pass(self) -> Layer:
        twin = super().for_one_pass()
        vars(twin)["body"] = [layer.for_one_pass() for layer in self.body]
        vars(twin)["shortcut"] = [layer.for_one_pass() for layer in self.shortcut]
        return twin

    def leaves(self) -> Iterator[Layer]:
        for layer in (*self.body, *self.shortcut):
            yield from layer.leaves()

    def forward(self, x: Array) -> Array:
        return run_in_order(self.body, x) + run_in_order(self.shortcut, x)

    def backward(self, dy: Array) -> Array:
        """Both branches get all of `dy`, and their gradients add."""
        through_shortcut = run_back_in_reverse(self.shortcut, dy)
        through_body = run_back_in_reverse(self.body, dy)
        return through_body + through_shortcut
