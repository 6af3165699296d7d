"""Settings as data that JSON can hold."""

from collections.abc import Sequence
from numbers import Real
from pathlib import PurePath
from typing import Any

from labkit.config.validated import Validated

_LONGEST = 4096  # items of a list that is saved as it is
_MOST_CHARACTERS = 10_000_000  # of all of them, if they are like the first


def _is_short(items: Sequence[Any]) -> bool:
    is_rows = len(items) > 2 and isinstance(items[0], str | list | dict)
    return len(items) <= _LONGEST and not (is_rows and len(items) * len(repr(items[0])) > _MOST_CHARACTERS)


def is_plain(value: Any) -> bool:
    """Whether `to_plain` keeps all of `value`."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return _is_short(value) and all(is_plain(item) for item in value)
    return value is None or isinstance(value, str | Real | PurePath | Validated)


def to_plain(value: Any) -> Any:
    """`value` as JSON can hold it, described in words if need be."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Validated):
        return {name: to_plain(item) for name, item in value}
    if isinstance(value, dict):
        return {str(name): to_plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value] if _is_short(value) else f"<{len(value)} items>"
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(getattr(value, "shape", None), tuple):
        return value.item() if value.shape == () else f"<array of shape {tuple(value.shape)}>"
    if hasattr(value, "__name__"):
        return value.__name__
    text = repr(value)
    return type(value).__name__ if " object at 0x" in text else text
