"""The user's hooks on parameters' gradients.

A linear hook, such as a mask, can act on each worker's gradient. Any other, such as a clamp, gives what
one process would get only if it acts on their sum. So it is taken off its parameter, and run by the update.
"""

from collections.abc import Callable
from typing import Any

import torch

Hooks = tuple[list[Callable[..., Any]], list[Callable[..., Any]]]  # on the gradient; and after it is stored

_LARGE = 1000.0


def needs_sum(parameter: torch.nn.Parameter) -> bool:
    if parameter._post_accumulate_grad_hooks:  # these may do anything to the parameter
        return True
    return not all(_is_linear(hook, parameter) for hook in (parameter._backward_hooks or {}).values())


def _is_linear(hook: Callable[..., Any], parameter: torch.Tensor) -> bool:
    def apply(gradient: torch.Tensor) -> torch.Tensor:
        result = hook(gradient := gradient.clone())
        return gradient if result is None else result

    first, second = torch.randn_like(parameter), torch.randn_like(parameter)
    pairs = [
        (apply(first + second), apply(first) + apply(second)),
        (apply(first * _LARGE) / _LARGE, apply(first)),
        (apply(first / _LARGE) * _LARGE, apply(first)),
    ]
    rounding = 100 * torch.finfo(parameter.dtype).eps
    return all((one - other).norm() <= rounding * other.norm() for one, other in pairs)


def take_hooks(parameter: torch.nn.Parameter) -> Hooks:
    taken = []
    for hooks in parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}:
        taken.append(list(hooks.values()))
        hooks.clear()
    return taken[0], taken[1]


def run_hooks(parameter: torch.nn.Parameter, hooks: Hooks) -> None:
    on_gradient, afterwards = hooks
    for hook in on_gradient:
        result = hook(parameter.grad)
        if result is not None:
            parameter.grad = result
    with torch.no_grad():
        for hook in afterwards:
            hook(parameter)
