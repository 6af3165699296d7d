"""Quantities written with their units."""

import math
import re

_NUMBER = r"\s*(\d+\.?\d*(?:[eE][-+]?\d+)?|\.\d+)\s*"
_BANDWIDTH = re.compile(_NUMBER + r"([kKMGT]i?)?(bits?/s|bps|b/s|B/s|bytes?/s)\s*")
_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}
_TIME = re.compile(_NUMBER + r"(s|ms|us|\N{MICRO SIGN}s|\N{GREEK SMALL LETTER MU}s|ns)\s*")


def bytes_per_second(text: object) -> float:
    """A bare number is refused, as nobody can tell whether it counts bits or bytes.

    >>> bytes_per_second("20 Gbit/s"), bytes_per_second("1 KiB/s")
    (2500000000.0, 1024.0)
    """
    match = _BANDWIDTH.fullmatch(text) if isinstance(text, str) else None
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError('it should be above 0 and have its unit, such as "20 Gbit/s" or "2.5 GB/s"')
    number, prefix, unit = match.groups("")
    base = 1024 if prefix.endswith("i") else 1000
    power = _POWERS[prefix[:1].upper()]
    per_byte = 1 if unit.startswith(("B", "byte")) else 8
    return float(number) * base**power / per_byte


def seconds(text: object) -> float:
    """
    >>> seconds("250 ms")
    0.25
    """
    match = _TIME.fullmatch(text) if isinstance(text, str) else None
    if not match or float(match[1]) == math.inf:
        raise ValueError('it should have its unit, such as "50 us" or "2 ms"')
    return float(match[1]) / {"s": 1, "ms": 1e3, "ns": 1e9}.get(match[2], 1e6)
