"""The call that makes a run, as text to paste into a cell."""

from pathlib import PurePath
from typing import Any

from labkit.config.catalog import SETTINGS
from labkit.config.cluster import VirtualCluster
from labkit.config.fault import Fault
from labkit.config.straggler import Straggler
from labkit.runs.profile import Profile


def python_line(function: str, settings: dict[str, Any], cluster: Any) -> str:
    """Defaults are left out. One of the user's own objects stands as a variable with its setting's name.

    >>> python_line("train", {"workers": 2, "lr": 0.1, "dataset": ([[1]], [0])}, None)
    'labkit.train(lr=0.1, dataset=dataset)'
    """
    defaults = {name: setting.default for name, setting in SETTINGS.items()}
    defaults |= {"servers": 1, "global_batch_size": None, "cluster": None}
    texts = {name: _literal(value) or name for name, value in (settings | {"cluster": cluster}).items()}
    given = [f"{name}={text}" for name, text in texts.items() if text != _literal(defaults[name])]
    return f"labkit.{function}({', '.join(given)})"


def _literal(value: Any) -> str | None:
    """None for what cannot be written out."""
    if isinstance(value, Straggler | Fault):
        return f"labkit.{value!r}".replace(", factor=1.0", "")
    if isinstance(value, tuple | list) and len(value) < 100:
        if all(isinstance(item, Straggler | Fault | str | int | float) for item in value):
            return f"[{', '.join(str(_literal(item)) for item in value)}]"
        return None
    if isinstance(value, PurePath):
        return repr(str(value))
    if isinstance(value, str | int | float | dict | VirtualCluster | Profile | None):
        return repr(value)
    return None
