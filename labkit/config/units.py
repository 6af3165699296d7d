"""Quantities written with their units."""

import math
import re

_NUMBER = r"\s*(\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+)\s*"
_BANDWIDTH = re.compile(_NUMBER + r"([kKMGT]i?)?(bits?/s|bps|b/s|B/s|bytes?/s)\s*")
_SIZE = re.compile(_NUMBER + r"([kKMGT]i?)?B\s*")
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_TIME = re.compile(
    _NUMBER + r"(days?|d|hours?|h|min|s|ms|us|\N{MICRO SIGN}s|\N{GREEK SMALL LETTER MU}s|ns)\s*"
)
_LONG_UNITS = {"min": 60, "h": 3600, "hour": 3600, "hours": 3600, "d": 86400, "day": 86400, "days": 86400}
_SHORT_UNITS = {"ms": 1e3, "us": 1e6, "\N{MICRO SIGN}s": 1e6, "\N{GREEK SMALL LETTER MU}s": 1e6, "ns": 1e9}


def bytes_per_second(text: object) -> float:
    """A bare number is refused, as nobody can tell whether it counts bits or bytes.

    >>> bytes_per_second("20 Gbit/s"), bytes_per_second("1 KiB/s")
    (2500000000.0, 1024.0)
    """
    number, prefix, unit = _parts_of(text, _BANDWIDTH, examples='"20 Gbit/s" or "2.5 GB/s"')
    per_byte = 1 if unit.startswith(("B", "byte")) else 8
    return float(number) * _factor(prefix) / per_byte


def size_in_bytes(text: object) -> float:
    """
    >>> size_in_bytes("96 GB"), size_in_bytes("1 KiB")
    (96000000000.0, 1024.0)
    """
    number, prefix = _parts_of(text, _SIZE, examples='"96 GB" or "80 GiB"')
    return float(number) * _factor(prefix)


def _parts_of(text: object, pattern: re.Pattern[str], examples: str) -> tuple[str, ...]:
    match = pattern.fullmatch(text) if isinstance(text, str) else None
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"it should be above 0 and have its unit, such as {examples}")
    return match.groups("")


def _factor(prefix: str) -> float:
    base = 1024 if prefix.endswith("i") else 1000
    return float(base ** _POWERS[prefix[:1].upper()])


def seconds(text: object) -> float:
    """
    >>> seconds("250 ms"), seconds("2 h")
    (0.25, 7200.0)
    """
    match = _TIME.fullmatch(text) if isinstance(text, str) else None
    if not match or float(match[1]) == math.inf:
        raise ValueError('it should have its unit, such as "50 us", "2 ms", "30 s", "5 min" or "2 h"')
    unit = match[2]
    return float(match[1]) * _LONG_UNITS.get(unit, 1) / _SHORT_UNITS.get(unit, 1)
