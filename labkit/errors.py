"""The errors that labkit raises, and the wording that they share."""

from collections.abc import Collection
from difflib import get_close_matches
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


class OutOfMemory(RunError):
    """A worker's part of the job is more than its virtual GPU holds. Nothing was started."""

    needed: dict[str, int]  # bytes by kind, at the peak of the fullest worker
    capacity: float
    fits_with: dict[str, Any]  # settings with which it would fit; empty if none were found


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
