"""The list of all settings, read off their definitions, for whatever must treat each of them alike."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

from labkit.config.about import About, Group
from labkit.config.settings import Config


@dataclass(frozen=True)
class Setting:
    name: str
    group: str  # its title
    default: Any
    about: About

    @property
    def default_in_words(self) -> str:
        """As Markdown."""
        if self.about.default:
            return self.about.default
        if self.default is None or self.default == ():
            return "none"
        if isinstance(self.default, str):
            return f'`"{self.default}"`'
        return f"`{self.default}`" if isinstance(self.default, bool) else f"{self.default:g}"

    @property
    def kind(self) -> str:
        """The JSON type of its values: "boolean", "integer", "number", "array" or "string"."""
        if any(isinstance(choice, bool) for choice in self.choices):
            return "boolean"
        return self._schema.get("type", "string")

    @property
    def choices(self) -> list[Any]:
        """Its values, if its type lists them."""
        return self._schema.get("enum", [])

    @property
    def least(self) -> float:
        return self._schema.get("minimum", self._schema.get("exclusiveMinimum", -math.inf))

    @property
    def below(self) -> float:
        return self._schema.get("exclusiveMaximum", math.inf)

    @property
    def _schema(self) -> dict[str, Any]:
        """Of a union, such as `int | None`, it describes the first member."""
        schema = _schemas()[self.name]
        return schema["anyOf"][0] if "anyOf" in schema else schema


@cache
def _schemas() -> dict[str, Any]:
    return Config.model_json_schema()["properties"]


def _read_definitions() -> dict[str, Setting]:
    settings = {}
    for group in reversed(Config.__bases__):
        assert issubclass(group, Group)
        for name, field in group.model_fields.items():
            abouts = [note for note in field.metadata if isinstance(note, About)]
            assert abouts, f"the setting {name} needs an About(...)"
            settings[name] = Setting(name, group.title, field.default, abouts[0])
    return settings


SETTINGS = _read_definitions()
LIVE_SETTINGS = [name for name, setting in SETTINGS.items() if setting.about.live]
SPEED_SETTINGS = [name for name, setting in SETTINGS.items() if setting.about.affects_speed]
LAYOUT_SETTINGS = [name for name, setting in SETTINGS.items() if setting.about.affects_layout]
