"""The errors that labkit raises, and the wording that they share."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any


class ConfigError(ValueError):
    """A setting is wrong, so nothing was started. It is a kind of `ValueError`.

    The message names the setting, and says how to mend it.
    """


class DataError(ValueError):
    """A dataset, a saved run, a trace or a log cannot be read. It is a kind of `ValueError`.

    The message names the file, and the place in it.
    """


class RunError(RuntimeError):
    """A run has failed. The message gives the first cause, and then its traceback, if it has one.

    `summary` is that cause in one sentence, and `traceback` is the rest. `role` and `rank` say which worker
    or server failed. `run` is the `Run`, with all that was recorded before the failure.
    """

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
    """A worker's part of the job does not fit on its virtual GPU. It is a kind of `RunError`.

    Nothing was started, so it has no `run`. `needed` has the bytes of each kind that the fullest worker
    needs, and `capacity` is what its GPU holds. `fits_with` has settings with which the job would fit, if
    labkit found any. docs/transformers.md#memory says what is counted.
    """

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
