"""The errors that labkit raises, and the checks and wording that they share."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from numbers import Integral
from typing import Any


class ConfigError(ValueError):
    """A setting is wrong. The message names it and the fix; nothing was started."""


class DataError(ValueError):
    """A dataset or a saved run cannot be read. The message names the file and the place."""


class RunError(RuntimeError):
    """A run failed. The message gives the first cause in one sentence, and then its traceback, if any."""

    run: Any = None  # the `Run`, with all that was recorded before it failed

    def __init__(self, summary: str, role: str | None = None, rank: int | None = None, traceback: str = ""):
        super().__init__(summary)
        self.summary = summary
        self.role = role
        self.rank = rank
        self.traceback = traceback

    def __str__(self) -> str:
        return f"{self.summary}\n\n{self.traceback}".rstrip()

    def to_json(self) -> dict[str, Any]:
        return {"summary": self.summary, "role": self.role, "rank": self.rank, "traceback": self.traceback}


class Aborted(BaseException):
    """Raised inside a rank to make it leave a run that is over.

    It is not an `Exception`, so that an `except Exception` in a user's code does not swallow it.
    """


def counted(number: int, thing: str) -> str:
    """A number with its noun, in the singular or the plural.

    >>> counted(1, "worker"), counted(2, "worker")
    ('1 worker', '2 workers')
    """
    return f"{number} {thing}" if number == 1 else f"{number} {thing}s"


def did_you_mean(word: object, choices: Collection[str]) -> str:
    """A sentence to add to a message, which offers the choice nearest to `word`. Empty if none is near."""
    nearest = get_close_matches(str(word).lower(), list(choices), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def check_choice(setting: str, value: object, choices: Collection[str]) -> None:
    """Raise `ConfigError` unless `value` is one of `choices`."""
    if not (isinstance(value, str) and value in choices):
        hint = did_you_mean(value, choices)
        raise ConfigError(f"{setting}={value!r} is not known.{hint} Choose from: {', '.join(choices)}.")


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise a `ConfigError` that calls it `name`.

    Nothing is guessed: text does not pass for a number, nor 2.0 for a whole one.

    >>> checked("rate", 1, float)
    1.0
    """
    from pydantic import ValidationError  # slow to import, and every process imports this module

    is_whole = isinstance(value, Integral) and not isinstance(value, bool)  # NumPy's integers too
    try:
        return _validator(annotation).validate_python(int(value) if is_whole else value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
        raise ConfigError(f"{name}={value!r:.80} is not valid: {reason}.") from None


def checked_arguments(owner: str, dataclass: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` for a dataclass, each `checked` against the annotation of its field."""
    annotations = {field.name: field.type for field in fields(dataclass)}
    for name in arguments:
        if name not in annotations:
            raise ConfigError(f"{owner} has no argument {name!r}.{did_you_mean(name, annotations)}")
    return {name: checked(f"{owner}: {name}", value, annotations[name]) for name, value in arguments.items()}


@cache
def _validator(annotation: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(annotation, config=ConfigDict(strict=True, arbitrary_types_allowed=True))
