"""From the setting `compression=` to a compressor, and from that to what a server is told of it."""

from dataclasses import fields
from typing import Any

from labkit.compression import low_rank, quantization, sparsification
from labkit.compression.base import Compressor
from labkit.compression.quantization import Float16, Narrowing
from labkit.config.validated import checked_arguments
from labkit.errors import ConfigError, check_choice

__all__ = [
    "COMPRESSORS",
    "Compressor",
    "Float16",
    "Narrowing",
    "compressor_from_meta",
    "compressor_to_meta",
    "make_compressor",
]


def _built_in() -> dict[str, Any]:
    """Every compressor with a `name` in the three families' files. Each is a dataclass of its arguments."""
    found = {}
    for family in (quantization, sparsification, low_rank):
        for kind in vars(family).values():
            if _is_compressor_class(kind) and "name" in vars(kind):
                found[kind.name] = kind
    return found


def _is_compressor_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Compressor)


COMPRESSORS = _built_in()

_NAMES = {kind: name for name, kind in COMPRESSORS.items()}
_USERS_OWN = "own"  # in place of a name, in what a server is told


def make_compressor(setting: Any) -> Compressor | None:
    """Make a compressor from a name, or from a dict with the name as its "type". A user's own is checked.

    >>> make_compressor({"type": "topk", "ratio": 0.01})
    TopK(ratio=0.01)
    """
    if _is_compressor_class(setting):
        setting = setting()
    if isinstance(setting, Compressor):
        kind = type(setting)
        if kind.encode is Compressor.encode or kind.decode is Compressor.decode:
            raise ConfigError(f"compression: {kind.__name__} must define both encode and decode.")
        return setting

    arguments = dict(setting) if isinstance(setting, dict) else {"type": setting}
    name = arguments.pop("type", "")
    if name in (None, "none"):
        return None
    check_choice("compression", name, COMPRESSORS)
    kind = COMPRESSORS[name]
    return kind(**checked_arguments(f"compression {name!r}", kind, arguments))


def compressor_to_meta(compressor: Compressor) -> dict[str, Any]:
    """Describe a compressor to a server, as plain data.

    Messages never carry code. A user's own compressor, which includes any subclass of a built-in one,
    reaches the servers with the job, and this only tells them to use it.
    """
    name = _NAMES.get(type(compressor))
    if name is None:
        return {"type": _USERS_OWN}
    arguments = {field.name: getattr(compressor, field.name) for field in fields(COMPRESSORS[name])}
    return {"type": name} | arguments


def compressor_from_meta(meta: dict[str, Any], own: Compressor | None) -> Compressor:
    """On a server, the compressor that `meta` describes. `own` is the one that came with the job."""
    compressor = own if meta["type"] == _USERS_OWN else make_compressor(meta)
    if compressor is None:
        raise ConfigError(
            "The servers lack the code of this Compressor; pass it as compression= to spmd too."
        )
    return compressor
