"""What a strategy or a compressor keeps, as JSON and tensors, so that a checkpoint needs no pickle."""

from typing import Any

import numpy as np

from labkit.device import Array, beside, on_gpu, to_host

_CONTAINERS = {"list": list, "tuple": tuple, "dict": dict}


def flatten(value: Any, tensors: dict[str, Array]) -> Any:
    """Plain data, with each array moved to `tensors`. All but numbers and text say what kind they were.

    >>> flatten({"seen": (1, np.zeros(2))}, tensors={})
    {'dict': [{'tuple': ['seen', {'tuple': [1, {'array': 'own/0'}]}]}]}
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    is_array = isinstance(value, np.ndarray | np.generic) or on_gpu(value)
    if is_array and value.dtype.kind in "biuf":
        name = f"own/{len(tensors)}"
        tensors[name] = to_host(value).copy(order="C")
        return {"scalar" if isinstance(value, np.generic) else "array": name}
    if type(value) in _CONTAINERS.values():
        items = value.items() if isinstance(value, dict) else value
        return {type(value).__name__: [flatten(item, tensors) for item in items]}
    return {"lost": type(value).__name__}  # refusing it here would cost the user the run


def unflatten(saved: Any, tensors: dict[str, Array], weights: Array) -> Any:
    """The reverse. Arrays go to the device of `weights`."""
    if not isinstance(saved, dict):
        return saved
    [(kind, content)] = saved.items()
    if kind == "lost":
        raise TypeError(
            f"the state held a {content}; a checkpoint keeps arrays, numbers, text, lists and dicts"
        )
    if kind == "array":
        return beside(weights, tensors[content].copy())
    if kind == "scalar":
        return tensors[content][()]
    return _CONTAINERS[kind](unflatten(item, tensors, weights) for item in content)
