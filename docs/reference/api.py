"""The entries of api.md: for each name a heading, how to call it, and its docstring."""

import inspect
import pkgutil
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any

from pydantic import BaseModel

from reference.docstrings import as_markdown, members_of
from reference.markdown import fenced

_WIDTH = 80  # of a signature, which is about what the site shows without scrolling
_MADE_BY_LABKIT = {"Bench", "Check", "Comm", "Comparison", "Diagnosis", "KVStore", "Run", "Sweep", "Tuning"}


def api(*paths: str) -> str:
    """A path is a name such as `labkit.train` or `labkit.Run.wait`; or `labkit.Run.*`, for every member."""
    entries = []
    for path in paths:
        owner_path, _, name = path.rpartition(".")
        owner = pkgutil.resolve_name(owner_path)
        if inspect.isclass(owner):
            entries += [_member(owner, each) for each in (members_of(owner) if name == "*" else [name])]
        else:
            is_importable = owner_path in ("labkit", "labkit.kvstore", "labkit.nn", "labkit.optimizer")
            entries.append(_name(path if is_importable else name, getattr(owner, name)))
    return "\n\n".join(entries)


def _name(title: str, value: Any) -> str:
    parts = [f"### `{title}`"]
    if not inspect.isclass(value) or _is_called_with_arguments(value):
        parts.append(_call(title, _parameters(value)))
    return "\n\n".join([*parts, as_markdown(value.__doc__)])


def _member(kind: type, name: str) -> str:
    title = f"{kind.__name__}.{name}"
    parts = [f"#### `{title}`"]
    if isinstance(method := getattr(kind, name, None), FunctionType | MethodType):
        parts.append(_call(title, [each for each in _parameters(method) if each.name != "self"]))
    return "\n\n".join([*parts, as_markdown(members_of(kind)[name])])


def _is_called_with_arguments(kind: type) -> bool:
    if kind.__name__ in _MADE_BY_LABKIT or issubclass(kind, Exception):
        return False
    return kind.__init__ is not object.__init__


def _parameters(value: Any) -> list[Parameter]:
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return [
            Parameter(name, Parameter.KEYWORD_ONLY, default=_default_of(field))
            for name, field in value.model_fields.items()
        ]
    parameters = inspect.signature(value).parameters.values()
    return [parameter.replace(annotation=Parameter.empty) for parameter in parameters]


def _default_of(field: Any) -> Any:
    return Parameter.empty if field.is_required() else field.get_default(call_default_factory=True)


def _call(title: str, parameters: list[Parameter]) -> str:
    """The fence says "py", since the tests run each block that says "python"."""
    arguments = str(inspect.Signature(parameters))
    line = title + arguments
    if len(line) > _WIDTH:
        line = "\n".join([f"{title}(", *_wrapped(arguments[1:-1].split(", ")), ")"])
    return fenced(line, "py")


def _wrapped(pieces: list[str]) -> list[str]:
    lines = ["   "]
    for piece in pieces:
        if len(f"{lines[-1]} {piece},") > _WIDTH:
            lines.append("   ")
        lines[-1] += f" {piece},"
    return lines
