"""Where a model of blocks finds its weights. No model assumes that it holds a whole copy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

from labkit.device import Array, beside
from labkit.nn.model import LayerInfo
from labkit.nn.weights import Gradients


class Parameters(ABC):
    """Layers go by their position in the model's list."""

    @abstractmethod
    def acquire(self, layer: int) -> Array:
        """The layer's flat weights, which hold until `release`."""

    def release(self, layer: int) -> None:  # noqa: B027
        """The pass has no more use for them."""

    @abstractmethod
    def gradients(self, layer: int, is_first: bool) -> Gradients:
        """Where a pass is to add the layer's gradients. `is_first` if no pass of this step has added any."""

    def reduce(self, layer: int, is_last: bool) -> None:  # noqa: B027
        """The pass has added all of them. `is_last` if no other pass of this step will."""

    @abstractmethod
    def fill(self, start: int, values: Array) -> None:
        """Set some of the weights, from `start` on among those of all layers."""


class WholeParameters(Parameters):
    """This worker has them all, in two flat arrays. A store, with servers or not, keeps replicas equal."""

    def __init__(self, layers: Sequence[LayerInfo], weights: Array, grads: Array):
        parts = [slice(*ends) for ends in pairwise([0, *accumulate(layer.size for layer in layers)])]
        self._flat = weights
        self._weights = [weights[part] for part in parts]
        self._gradients = [Gradients(layer, grads[part]) for layer, part in zip(layers, parts, strict=True)]

    def acquire(self, layer: int) -> Array:
        return self._weights[layer]

    def gradients(self, layer: int, is_first: bool) -> Gradients:
        if is_first:
            self._gradients[layer].written.clear()
        return self._gradients[layer]

    def fill(self, start: int, values: Array) -> None:
        self._flat[start : start + values.size] = beside(self._flat, values)
