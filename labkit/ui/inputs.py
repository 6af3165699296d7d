"""Single widgets for the dashboard's controls."""

from collections.abc import Iterable
from typing import Any

import ipywidgets as widgets

from labkit.config.catalog import SETTINGS
from labkit.kvstore.registry import name_of
from labkit.runs.choices import choices_of

NONE = "none"  # how a list shows None; a box for a number shows it as 0
_HUGE = 1e9
_LONGEST_LABEL = 60


class _Own:
    """Wraps a setting that is not a name, which a dropdown could not compare with its other options."""

    def __init__(self, value: Any):
        self.value = value


def control_for(name: str, value: Any) -> Any:
    """The widget that suits a setting's type."""
    setting = SETTINGS[name]
    label = setting.about.control
    optional = setting.default is None
    if setting.kind == "boolean":
        return widgets.Checkbox(value, description=label)
    if setting.kind == "integer":
        return whole_number(label, value or 0, least=0 if optional else int(max(setting.least, -_HUGE)))
    if setting.kind == "number":
        is_fraction = setting.below == 1
        return widgets.BoundedFloatText(
            value or 0,
            min=0 if optional else max(setting.least, -_HUGE),
            max=0.9999 if is_fraction else _HUGE,
            step=0.05 if is_fraction else None,
            description=label,
        )
    names = [NONE, *choices_of(name)] if optional else choices_of(name)
    return dropdown(label, names, value or NONE)


def value_of(widget: Any) -> Any:
    return widget.value.value if isinstance(widget.value, _Own) else widget.value


def dropdown(label: str, names: Iterable[str], value: Any) -> Any:
    """A list of names. A value that is not among them, such as the user's own model, is added."""
    options: dict[str, Any] = {name: name for name in names}
    if not (isinstance(value, str) and value in options):
        shown = _in_few_words(value)
        value = _Own(value)
        options[shown] = value
    return widgets.Dropdown(options=options, value=value, description=label)


def whole_number(label: str, value: int, least: int = 1) -> Any:
    return widgets.BoundedIntText(value, min=least, max=max(4096, value), description=label)


def _in_few_words(value: Any) -> str:
    if isinstance(value, tuple | list):
        return "your arrays"
    text = str(value)
    return name_of(value) if text.startswith("<") or len(text) > _LONGEST_LABEL else text
