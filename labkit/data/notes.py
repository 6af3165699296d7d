"""Wording for what a reader guessed or changed, which stays short however wide the table is."""

_MOST_ITEMS = 6
_MOST_CHARACTERS = 30


def short(text: str) -> str:
    """A name or a cell, on one line and cut to a length that suits a sentence."""
    text = " ".join(text.split())
    return text if len(text) <= _MOST_CHARACTERS else text[: _MOST_CHARACTERS - 3] + "..."


def listed(items: list[str]) -> str:
    """
    >>> listed(list("abcdefgh"))
    'a, b, c, d, e, f and 2 more'
    """
    shown = ", ".join(items[:_MOST_ITEMS])
    return shown if len(items) <= _MOST_ITEMS else f"{shown} and {len(items) - _MOST_ITEMS} more"


def note(what: str, items: list[str]) -> list[str]:
    """One sentence about all the items, or none if there are none."""
    return [f"{what}: {listed(items)}."] if items else []
