"""A flag for each setting, made from the setting's own definition."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from labkit.cli import mxnet
from labkit.config import from_text
from labkit.config.catalog import SETTINGS, Setting
from labkit.runs.choices import choices_of

_READERS: dict[str, Callable[[str], Any]] = {
    "integer": int,
    "number": float,
    "array": from_text.numbers,
    "string": str,
}
_PLACEHOLDERS: dict[Any, str] = {int: "N", float: "X", from_text.numbers: "X,X"}


def add_flags(parser: argparse.ArgumentParser) -> dict[str, Any]:
    """Return the sections of the help, by the titles of the settings' groups."""
    sections: dict[str, Any] = {}
    for setting in SETTINGS.values():
        if setting.group not in sections:
            sections[setting.group] = parser.add_argument_group(setting.group.lower())
        if setting.about.flag:
            sections[setting.group].add_argument(
                *spellings(setting.name), dest=setting.name, help=_help(setting), **_reading(setting)
            )
    return sections


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name, setting in SETTINGS.items() if setting.about.flag}
    return {name: value for name, value in values.items() if value is not None}


def spellings(name: str) -> list[str]:
    flag = "--" + name.replace("_", "-")
    return [flag, *mxnet.FLAGS.get(flag, [])]


def _reading(setting: Setting) -> dict[str, Any]:
    if setting.kind == "boolean":
        return {"action": argparse.BooleanOptionalAction}
    reader = setting.about.from_text or _READERS[setting.kind]
    return {"type": reader, "metavar": _PLACEHOLDERS.get(reader, "TEXT")}


def _help(setting: Setting) -> str:
    text = setting.about.meaning
    if choices := choices_of(setting.name):
        text += f". Choose from: {', '.join(choices)}"
    text += f" (default: {setting.default_in_words})"
    without_links = re.sub(r"\[([^]]+)]\([^)]*\)", r"\1", text)
    return without_links.replace("`", "").replace("%", "%%")
