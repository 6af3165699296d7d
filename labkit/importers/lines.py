"""What the lines of all logs have in common: numbers, and the prefixes that loggers and launchers add."""

import re
from contextlib import suppress
from datetime import datetime

# It is followed by no more of a number, so that a decimal comma is refused and not taken for the end.
NUMBER = r"[-+]?(?i:\d+(?:\.\d*)?(?:e[-+]?\d+)?|nan|inf)(?!\d|[.,]\d)"
COUNT = r"\d{1,9}(?!\d)"

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")  # and the cursor's movements, which progress bars print
_ASSIGNMENT = re.compile(rf"(?<![\w-])([\w-]+)=({NUMBER})")
_RANK = re.compile(r"Node\[(\d{1,5})\]|\[\d+,(\d{1,5})\]<std", re.IGNORECASE)  # the second is mpirun's tag
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?")
_LEAST, _MOST = 1e-9, 1e12


def plain_lines(text: str) -> list[str]:
    """Without colours, and whatever their ends. The last is empty if the text ends with a whole line."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as in a log that was copied from a web page
    return re.split(r"\r*\n|\r", _COLOUR.sub("", text))


def assignments(text: str) -> dict[str, float]:
    """
    >>> assignments("Loss=0.5, top-1=0.25")
    {'loss': 0.5, 'top-1': 0.25}
    """
    return {name.lower(): float(value) for name, value in _ASSIGNMENT.findall(text)}


def is_plausible(figure: float) -> bool:
    """Whether a speed or a time can be meant. Any other is a misprint."""
    return _LEAST < figure < _MOST


def rank_in(prefix: str) -> int | None:
    tag = _RANK.search(prefix)
    return int(tag[1] or tag[2]) if tag else None


def time_in(prefix: str) -> datetime | None:
    with suppress(ValueError):
        if stamp := _TIME.search(prefix):
            return datetime.fromisoformat(stamp[0])
    return None
