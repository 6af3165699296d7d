"""Putting code of ours around PyTorch's functions, out of `torch.compile`'s sight."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_LATER_KEYS = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_libraries: list[torch.library.Library] = []  # a kernel lasts only as long as its library


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` tries to compile all Python that runs within a compiled function, but not this."""
    return torch.compiler.disable(function)


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, a call of `owner.name(*args)` is one of `around(original, *args)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    replacement = untraced(wrapper)
    setattr(owner, name, replacement)
    home = sys.modules.get(getattr(original, "__module__", ""))
    if getattr(home, name, None) is original:  # pickle looks for a function where it was defined
        setattr(home, name, replacement)


def intercept(namespace: str, name: str, around: Callable[[Callable[[], Any], dict[str, Any]], Any]) -> None:
    """From now on, every call of this operator is one of `around(go_on, arguments)`, even one from C++.

    PyTorch's dispatcher passes an operator down a list of keys, to its device's kernel. BackendSelect is
    always in that list, so a kernel under that key sees every call, and `go_on()` hands it to the next.
    """
    operator = getattr(getattr(torch.ops, namespace), name).default
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}

    def kernel(keys: Any, *args: Any) -> Any:
        go_on = functools.partial(operator.redispatch, keys & _LATER_KEYS, *args)
        return around(go_on, defaults | dict(zip(defaults, args, strict=False)))

    _libraries.append(torch.library.Library(namespace, "IMPL"))
    _libraries[-1].impl(name, untraced(kernel), "BackendSelect", with_keyset=True)
