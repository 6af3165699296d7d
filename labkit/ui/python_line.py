"""The call that makes a run, as text to paste into a cell."""

from pathlib import PurePath
from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.config.settings import Config
from labkit.config.straggler import Straggler
from labkit.runs.profile import Profile


def python_line(function: str, settings: dict[str, Any], cluster: Any) -> str:
    """Defaults are left out. One of the user's own objects stands as a variable with its setting's name.

    >>> python_line("train", {"workers": 2, "lr": 0.1, "dataset": ([[1]], [0])}, None)
    'labkit.train(lr=0.1, dataset=dataset)'
    """
    defaults = {name: field.default for name, field in Config.model_fields.items()}
    defaults |= {"servers": 1, "global_batch_size": None, "cluster": None}
    texts = {name: _literal(value) or name for name, value in (settings | {"cluster": cluster}).items()}
    given = [f"{name}={text}" for name, text in texts.items() if text != _literal(defaults[name])]
    return f"labkit.{function}({', '.join(given)})"


def _literal(value: Any) -> str | None:
    if isinstance(value, Straggler):
        return f"labkit.{value!r}".replace(", factor=1.0", "")
    if isinstance(value, tuple | list) and len(value) < 100:
        flat = all(isinstance(item, Straggler | str | int | float) for item in value)
        return f"[{', '.join(str(_literal(item)) for item in value)}]" if flat else None
    if isinstance(value, PurePath):
        return repr(str(value))
    return (
        repr(value) if isinstance(value, str | int | float | dict | VirtualCluster | Profile | None) else None
    )
