"""A user's `torch.nn.Module` and loss, as a blueprint: checked, and described as layers."""

import copy
from typing import Any

import torch
from numpy.typing import DTypeLike

from labkit.device import Allocator, Cost, Shape
from labkit.errors import ConfigError
from labkit.nn.model import Blueprint, LayerInfo, Model
from labkit.pytorch.model import TorchModel
from labkit.pytorch.trial import run_trial

_LOSSES_FOR_NUMBERS = ("mse", "l1", "huber", "bce", "binary_cross", "poisson", "kl")  # parts of their names
_USUAL_IMAGE_SIDES = (224, 32, 28, 8)  # ImageNet, CIFAR, MNIST and digits


def wants_numbers(loss: Any) -> bool:
    """Whether this is one of PyTorch's losses that take targets as numbers, and not as classes."""
    is_pytorchs = str(getattr(loss, "__module__", "")).startswith("torch")
    name = getattr(loss, "__name__", type(loss).__name__).lower()  # of a function, or else of its class
    return is_pytorchs and any(part in name for part in _LOSSES_FOR_NUMBERS)


class TorchBlueprint(Blueprint):
    """Holds a copy of the module, so the user's own never changes.

    `loss(outputs, targets)` gives a batch's mean; by default it is cross-entropy. Each submodule that has
    trained parameters of its own is one layer.
    """

    def __init__(self, module: torch.nn.Module, loss: Any = None):
        if isinstance(loss, type) or not (loss is None or callable(loss)):
            raise ConfigError("loss should be a function of (outputs, targets), such as torch.nn.MSELoss().")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise ConfigError("model: TorchScript cannot be used; give the module that it was made from.")
        self._module = copy.deepcopy(module).cpu().float()
        self._loss = loss or torch.nn.functional.cross_entropy
        self._needs_class_scores = loss is None
        self._described: list[LayerInfo] = []  # kept, so that the ranks need not count again

    def describe(self, shape: Shape, classes: int) -> list[LayerInfo]:
        from labkit.pytorch.flops import count_flops  # slow to import, and the ranks have no need of it

        self._check_fits(shape, classes)  # first, as a lazy module makes its parameters when it runs
        layers = _trained_by_submodule(self._module)
        if not layers:
            raise ConfigError("model: it has no parameter that requires a gradient.")
        spare = copy.deepcopy(self._module)  # a pass may change a module, as when it counts its calls
        weights = [list(parameters.values()) for parameters in _trained_by_submodule(spare).values()]
        counted = count_flops(spare, shape, weights)

        self._described = []
        for (submodule, parameters), flops in zip(layers.items(), counted, strict=True):
            tensors = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
            forward = Cost(flops=flops.forward, kernels=1)
            backward = Cost(flops=flops.backward, kernels=2)
            self._described.append(LayerInfo(submodule or "model", tensors, forward, backward))
        return self._described

    def build(self, shape: Shape, classes: int, empty: Allocator, dtype: DTypeLike, seed: int) -> Model:
        layers = self._described or self.describe(shape, classes)
        return TorchModel(copy.deepcopy(self._module), copy.deepcopy(self._loss), layers, empty, dtype)

    def guess_shape(self) -> Shape:
        """A shape of sample that the module takes, for a `Profile` that was given none."""
        for shape in _likely_shapes(self._module):
            try:
                run_trial(self._module, shape)
            except Exception:
                continue
            return shape
        raise ConfigError("Profile cannot tell what this module takes; give input_shape=, without the batch.")

    def _check_fits(self, shape: Shape, classes: int) -> None:
        try:
            output = run_trial(self._module, shape)
        except Exception as error:
            raise ConfigError(f"model: it fails on a batch of samples of shape {shape}: {error}") from error
        scores_every_class = len(output) == 1 and output[0] >= classes
        if self._needs_class_scores and classes and not scores_every_class:
            raise ConfigError(
                f"model: its output has shape {output} a sample, and there are {classes} classes."
            )


def _trained_by_submodule(module: torch.nn.Module) -> dict[str, dict[str, torch.nn.Parameter]]:
    """The trained parameters by name, under the name of the first submodule that declares each."""
    layers: dict[str, dict[str, torch.nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.requires_grad:
            submodule, _, _ = name.rpartition(".")
            layers.setdefault(submodule, {})[name] = parameter
    return layers


def _likely_shapes(module: torch.nn.Module) -> list[Shape]:
    """The second axis of the first weight is the number of input features, or of channels."""
    weights = (parameter for parameter in module.parameters() if parameter.ndim > 1)
    first = next(weights, torch.empty(0, 0))
    inputs = first.shape[1]
    if first.ndim == 4:  # a convolution's
        return [(inputs, side, side) for side in _USUAL_IMAGE_SIDES]
    return [(inputs,)]
