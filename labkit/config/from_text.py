"""From the text of a flag to its value."""

import argparse
import json
from typing import Any


def numbers(text: str) -> list[float]:
    return [float(number) for number in text.split(",") if number.strip()]


def fraction_or_dataset(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def name_or_position(text: str) -> int | str:
    return int(text) if text.removeprefix("-").isdecimal() else text


def name_or_json(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith("{") else text
    except ValueError:
        raise argparse.ArgumentTypeError(
            f'{text} is not JSON, such as {{"type": "topk", "ratio": 0.1}}'
        ) from None


def pairs(text: str) -> dict[str, Any]:
    """From "a=1,b=2", or JSON. The settings' own checks turn the values into numbers."""
    if text.lstrip().startswith("{"):
        return name_or_json(text)
    found = {}
    for part in filter(str.strip, text.split(",")):
        name, equals, value = part.partition("=")
        if not equals:
            raise argparse.ArgumentTypeError(f"{text!r} should look like name=value,name=value")
        found[name.strip()] = value.strip()
    return found
