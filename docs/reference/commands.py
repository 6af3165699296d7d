"""The tables of command-line.md, read off the commands' own parsers."""

import argparse
import pkgutil
import re
from collections.abc import Callable
from importlib import import_module
from itertools import groupby
from types import ModuleType
from typing import Any

import labkit.cli
from labkit.cli import clusters, train
from labkit.cli.flags import add_flags
from labkit.config.catalog import SETTINGS
from reference.markdown import anchor_of, fenced, table

_AddArguments = Callable[[argparse.ArgumentParser], Any]

# Flags that several commands take. The page lists each set once, and leaves it out of the larger ones.
_SHARED: dict[str, _AddArguments] = {
    "settings": add_flags,
    "cluster": clusters.add_arguments,
    "job": train.add_job_arguments,
}
_FLAG = re.compile(r"(?<![\w`-])--?[a-zA-Z][\w-]*")


def command_modules() -> dict[str, ModuleType]:
    names = [module.name for module in pkgutil.iter_modules(labkit.cli.__path__)]
    modules = {name: import_module(f"labkit.cli.{name}") for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "main")}


def parser_of(add_arguments: _AddArguments) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    add_arguments(parser)
    return parser


def commands() -> str:
    rows = [
        (f"[`labkit {name}`](#labkit-{name})", module.__doc__.splitlines()[0].removesuffix("."))
        for name, module in command_modules().items()
    ]
    return table(["Command", "What it does"], rows)


def flags(name: str) -> str:
    """Of a command, or of one of the shared sets."""
    if name == "settings":
        return _flags_of_settings()
    if name in _SHARED:
        return _table(_own(_SHARED[name]))
    add_arguments = command_modules()[name].add_arguments
    own = _own(add_arguments)
    positionals = [_spellings(action)[0] for action in own if not action.option_strings]
    usage = fenced(" ".join(["labkit", name, "[FLAGS]", *positionals]), "text")
    return f"{usage}\n\n{_table(own)}" if own else usage


def _flags_of_settings() -> str:
    """settings.md says what each means, so this only spells them."""
    rows = []
    for group, actions in groupby(_shown(add_flags), key=lambda action: SETTINGS[action.dest].group):
        link = f"[{group}](settings.md{anchor_of(group)})"
        rows.append((link, ", ".join(_in_code(_spellings(action), " or ") for action in actions)))
    return table(["Settings", "Flags"], rows)


def _shown(add_arguments: _AddArguments) -> list[argparse.Action]:
    """argparse has no public list of a parser's arguments."""
    return [action for action in parser_of(add_arguments)._actions if action.help != argparse.SUPPRESS]


def _own(add_arguments: _AddArguments) -> list[argparse.Action]:
    """Less each shared set that it has whole."""
    actions = {action.dest: action for action in _shown(add_arguments)}
    listed_elsewhere = set()
    for shared in _SHARED.values():
        names = {action.dest for action in _shown(shared)}
        if shared is not add_arguments and names <= actions.keys():
            listed_elsewhere |= names
    return [action for name, action in actions.items() if name not in listed_elsewhere]


def _table(actions: list[argparse.Action]) -> str:
    rows = [(_in_code(_spellings(action), ", "), _meaning(action)) for action in actions]
    return table(["Argument", "Meaning"], rows)


def _spellings(action: argparse.Action) -> list[str]:
    """As `--help` has them, but with the value after the last one only."""
    value = str(action.metavar or action.dest.upper())
    if action.choices:
        value = "{" + ",".join(action.choices) + "}"
    value = {0: "", "?": f"[{value}]", argparse.REMAINDER: f"[{value} ...]"}.get(action.nargs, value)
    *others, last = action.option_strings or [""]
    return [*others, f"{last} {value}".strip()]


def _in_code(spellings: list[str], between: str) -> str:
    return between.join(f"`{spelling}`" for spelling in spellings)


def _meaning(action: argparse.Action) -> str:
    assert action.help, f"the argument {action.dest} needs a help="
    text = _FLAG.sub(r"`\g<0>`", action.help % vars(action))
    return text[0].upper() + text[1:]
