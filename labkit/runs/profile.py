"""A model that is only layer sizes and times, for questions about speed that need no real gradients."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import DTypeLike

from labkit.config.validated import Count, Positive, Validated
from labkit.device import Allocator, Array, Cost, Shape
from labkit.errors import ConfigError, check_choice
from labkit.nn.model import Blueprint, Hook, LayerInfo, Model
from labkit.nn.zoo import IMAGENET, IMAGENET_MODELS

_BYTES = 4  # of a parameter, for `megabytes`


class _Arguments(Validated):
    megabytes: Positive | None
    layers: Count | None
    samples_per_second: Positive | None


class Profile(Blueprint):
    """A model by name, a PyTorch module, or `megabytes` of float32 weights in `layers` equal layers.

    `samples_per_second` is one worker's speed on its own. Without it, a named model's speed follows
    from its FLOPs and the virtual GPU. With a name, `megabytes` scales every layer to that total.

    >>> Profile("resnet18").parameters
    11689512
    """

    def __init__(
        self,
        model: Any = None,
        *,
        megabytes: float | None = None,
        layers: int | None = None,
        samples_per_second: float | None = None,
        input_shape: Sequence[int] | None = None,
    ):
        given = _Arguments(megabytes=megabytes, layers=layers, samples_per_second=samples_per_second)
        self._arguments: dict[str, Any] = {
            "model": model if isinstance(model, str | None) else type(model).__name__,
            **dict(given),
        }
        self.samples_per_second = given.samples_per_second
        if model is not None:
            if layers is not None:
                raise ConfigError("This model has layers of its own; leave out layers=.")
            described = _measured(model, input_shape)
        elif megabytes is None or samples_per_second is None:
            raise ConfigError("A Profile needs a model's name, or both megabytes= and samples_per_second=.")
        else:
            one, two = Cost(flops=1), Cost(flops=2)
            names = [f"layer{number + 1}" for number in range(given.layers or 1)]
            described = [LayerInfo(name, {f"{name}.weight": (1,)}, one, two) for name in names]
        if given.megabytes is not None:
            described = _resized(described, given.megabytes * 1e6 / _BYTES)
        if given.samples_per_second is not None:
            described = _timed(described, 1 / given.samples_per_second)
        self._layers = described

    @classmethod
    def _of(cls, layers: list[LayerInfo]) -> "Profile":
        """Of the layers that a run recorded."""
        profile = cls.__new__(cls)
        profile._layers, profile.samples_per_second = layers, None
        profile._arguments = {"megabytes": round(profile.megabytes, 2), "layers": len(layers)}
        return profile

    @property
    def parameters(self) -> int:
        return sum(layer.size for layer in self._layers)

    @property
    def megabytes(self) -> float:
        return self.parameters * _BYTES / 1e6

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._arguments.items() if value is not None]
        return f"labkit.Profile({', '.join(given).removeprefix('model=')})"

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        return self._layers

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        return _Hollow(self._layers, empty, dtype)


def is_torch_module(model: Any) -> bool:
    """PyTorch is never imported just to ask."""
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def _measured(model: Any, shape: Sequence[int] | None) -> list[LayerInfo]:
    if is_torch_module(model):
        from labkit.pytorch.module import TorchBlueprint

        blueprint = TorchBlueprint(model)
        return blueprint.describe(tuple(shape or blueprint.guess_shape()), 0)
    check_choice("Profile: model", model, IMAGENET_MODELS)
    return IMAGENET_MODELS[model]().describe(tuple(shape or IMAGENET[0]), IMAGENET[1])


def _resized(layers: list[LayerInfo], parameters: float) -> list[LayerInfo]:
    factor = parameters / sum(layer.size for layer in layers)
    sizes = [max(1, round(layer.size * factor)) for layer in layers]
    return [
        replace(layer, tensors={f"{layer.name}.weight": (size,)})
        for layer, size in zip(layers, sizes, strict=True)
    ]


def _timed(layers: list[LayerInfo], seconds: float) -> list[LayerInfo]:
    """Share one sample's time among the layers, by their FLOPs."""
    per_flop = seconds / sum(layer.forward.flops + layer.backward.flops for layer in layers)
    return [
        replace(
            layer,
            forward=Cost(layer.forward.flops * per_flop),
            backward=Cost(layer.backward.flops * per_flop),
        )
        for layer in layers
    ]


class _Hollow(Model):
    """It calls the hooks and computes nothing. The training loop waits out each layer's cost."""

    def forward(self, batch: tuple[Array, Array], need: Hook) -> float:
        for position in range(len(self.layers)):
            need(position)
        return math.nan

    def backward(self, ready: Hook, scale: float) -> None:
        for position in reversed(range(len(self.layers))):
            ready(position)

    def predict(self, x: Array) -> Array:
        raise TypeError("A Profile has no weights to predict with.")
