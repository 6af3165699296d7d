"""A module's trained parameters, tied to labkit's flat arrays.

A parameter of the flat type is a view of its part. One of a narrower type, such as bfloat16, keeps its own
memory, and is copied to and fro.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from labkit.nn.model import LayerInfo
from labkit.pytorch.tensors import as_real
from labkit.pytorch.work import OF_LOSS, Work


def trained_parameters(work: Work, layers: Sequence[LayerInfo]) -> dict[str, torch.nn.Parameter]:
    """In the order of the flat arrays. All others are frozen from now on."""
    parameters = work.parameters()
    trained = {name: parameters.pop(name) for layer in layers for name in layer.tensors}
    for parameter in parameters.values():
        parameter.requires_grad_(False)
    return trained


def flat_dtype(parameters: dict[str, torch.nn.Parameter]) -> torch.dtype:
    """The type that holds all of them exactly, and in which their gradients are summed."""
    is_double = any(as_real(parameter.data).dtype == torch.float64 for parameter in parameters.values())
    return torch.float64 if is_double else torch.float32


def layers_of(parameters: dict[str, torch.nn.Parameter]) -> dict[str, dict[str, torch.nn.Parameter]]:
    """Each submodule that has trained parameters of its own is one layer."""
    layers: dict[str, dict[str, torch.nn.Parameter]] = {}
    for name, parameter in parameters.items():
        submodule = name.rpartition(".")[0] or ("loss" if name.startswith(OF_LOSS) else "")
        layers.setdefault(submodule, {})[name] = parameter
    return layers


def views_of(flat: torch.Tensor, parameters: dict[str, torch.nn.Parameter]) -> dict[str, torch.Tensor]:
    """Each parameter's part of a flat array, in its shape."""
    shapes = [as_real(parameter.data).shape for parameter in parameters.values()]
    parts = flat.split([shape.numel() for shape in shapes])
    return {name: part.view(shape) for name, part, shape in zip(parameters, parts, shapes, strict=True)}


def like(parameter: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
    """`view` in the parameter's type: the same memory if that can be, and else a copy."""
    if not parameter.is_complex():
        return view.to(parameter.dtype)
    return torch.view_as_complex(view.clone()).to(parameter.dtype)


class _Tied(NamedTuple):
    name: str
    parameter: torch.Tensor
    view: torch.Tensor
    is_view: bool


class FlatParameters:
    def __init__(self, parameters: dict[str, torch.nn.Parameter], weights: torch.Tensor):
        views = views_of(weights, parameters)
        self._all = [
            _Tied(name, parameter, views[name], is_view=parameter.dtype == weights.dtype)
            for name, parameter in parameters.items()
        ]
        self._copies = [each for each in self._all if not each.is_view]

    def from_module(self) -> None:
        """Make the flat weights hold what the parameters hold, wherever the module has put those."""
        for _, parameter, view, is_view in self._all:
            if parameter.data_ptr() != view.data_ptr() or parameter.stride() != view.stride():
                view.copy_(as_real(parameter.data).clone())  # it may be another view of the same memory
                if is_view:
                    parameter.data = view

    def to_module(self) -> None:
        for _, parameter, view, _ in self._copies:
            parameter.data.copy_(like(parameter, view))

    def adopt(self) -> None:
        """Give the parameters the values that the flat weights have already."""
        for _, parameter, view, _ in self._all:
            parameter.data = like(parameter, view)

    def versions(self) -> list[tuple[int, int]]:
        """They change if a parameter is moved, or written to under autograd's eyes."""
        return [(parameter.data_ptr(), parameter._version) for _, parameter, _, _ in self._all]

    def changed_since(self, versions: list[tuple[int, int]]) -> Iterator[str]:
        """A mere move, such as an RNN's `flatten_parameters` on a GPU, is no change."""
        for (name, parameter, view, _), (place, version) in zip(self._all, versions, strict=True):
            if parameter.data_ptr() != place:
                if not torch.equal(parameter.data, like(parameter, view)):
                    yield name
            elif parameter._version != version:
                yield name
