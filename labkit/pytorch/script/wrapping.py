"""Putting code of ours around PyTorch's functions, out of `torch.compile`'s sight."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` tries to compile all Python that runs within a compiled function, but not this."""
    return torch.compiler.disable(function)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, a call of `owner.name(*args)` is one of `around(original, *args)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, untraced(wrapper))
