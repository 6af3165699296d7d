"""The Chrome trace format, which both profilers write.

Events are decoded one at a time and only their essentials kept. That takes a fraction of the memory of
`json.loads`, and a file that stops short still gives all that came before the cut.
"""

import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from labkit.errors import DataError
from labkit.importers.files import Text

_SPACE = re.compile(r"\s*")
_BROKEN_TOKEN = re.compile(r"[\w.+\\-]*\s*\Z")
_DECODER = json.JSONDecoder(strict=False)  # PyTorch leaves control characters in names unescaped


class Slice(NamedTuple):
    """Something that took time, in µs on the file's clock."""

    start: float
    end: float
    name: str
    category: str
    thread: tuple[Any, Any]  # pid, tid
    correlation: int | None  # shared by a GPU kernel and the call that launched it
    args: dict[str, Any] | None


@dataclass
class Trace:
    path: Path
    cut_off: bool
    header: dict[str, Any] = field(default_factory=dict)  # all but the events
    slices: list[Slice] = field(default_factory=list)  # by start; a parent comes before its children


def is_trace(text: str) -> bool:
    if re.match(r'\s*\[\s*\{\s*"', text):
        return '"ph"' in text
    return bool(re.match(r'\s*\{\s*"', text)) and '"traceEvents"' in text


def read_trace(file: Text, keep_args: re.Pattern[str]) -> Trace:
    """Arguments are most of a trace, so only the slices whose names match `keep_args` keep theirs."""
    parser = _Parser(file, keep_args)
    try:
        parser.parse()
    except json.JSONDecodeError as error:
        if not (error.msg.startswith("Unterminated") or _BROKEN_TOKEN.match(file.text, error.pos)):
            raise parser.error(error.pos, f"this is not JSON ({error.msg})") from None
        parser.trace.cut_off = True
    except (ValueError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        raise parser.error(parser.at, "this value is too long or too deeply nested") from None
    parser.trace.slices.sort(key=lambda piece: (piece.start, -piece.end))
    return parser.trace


class _Parser:
    def __init__(self, file: Text, keep_args: re.Pattern[str]):
        self.trace = Trace(file.path, file.cut_off)
        self.at = 0
        self._text = file.text
        self._keep_args = keep_args
        self._threads: dict[tuple[Any, Any], tuple[Any, Any]] = {}  # so that slices share one tuple
        self._begun: dict[tuple[Any, Any], list[dict[str, Any]]] = defaultdict(list)

    def parse(self) -> None:
        if self._peek() == "[":
            self._items("[", "]", self._event)
        else:
            self._items("{", "}", self._member)
        if self._peek():
            raise self.error(self.at, "more follows the end of the trace; give each trace its own file")

    def error(self, at: int, problem: str) -> DataError:
        line, column = self._text.count("\n", 0, at) + 1, at - self._text.rfind("\n", 0, at)
        return DataError(f"{self.trace.path}, line {line}, column {column}: {problem}.")

    def _items(self, opening: str, closing: str, read_item: Callable[[], None]) -> None:
        self._expect(opening)
        while self._peek() != closing:
            read_item()
            if self._peek() != closing:
                self._expect(",")
        self.at += 1

    def _member(self) -> None:
        name = str(self._value())
        self._expect(":")
        if name == "traceEvents":
            self._items("[", "]", self._event)
        else:
            self._peek()
            self.trace.header[name] = self._value()

    def _event(self) -> None:
        at, event = self.at, self._value()
        try:
            kind = event.get("ph")
            if kind == "X":
                self._add(event, float(event["ts"]) + float(event["dur"]))
            elif kind == "B":
                self._begun[event.get("pid"), event.get("tid")].append(event)
            elif kind == "E" and (begun := self._begun[event.get("pid"), event.get("tid")]):
                self._add(begun.pop(), float(event["ts"]))
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise self.error(at, "an event needs a name, and numbers for its times (ts, dur)") from None

    def _add(self, event: dict[str, Any], end: float) -> None:
        start, name, args = float(event["ts"]), sys.intern(event["name"]), event.get("args") or {}
        if not math.isfinite(end - start):
            raise ValueError
        if end < start:  # PyTorch's mark for what was still running when the profiler stopped
            return
        category = sys.intern((event.get("cat") or "").lower())
        thread = event.get("pid"), event.get("tid")
        thread = self._threads.setdefault(thread, thread)
        correlation = number if isinstance(number := args.get("correlation"), int) else None
        kept = args if self._keep_args.match(name) else None
        self.trace.slices.append(Slice(start, end, name, category, thread, correlation, kept))

    def _value(self) -> Any:
        value, self.at = _DECODER.raw_decode(self._text, self.at)
        return value

    def _peek(self) -> str:
        """Skip white space, and give the next character."""
        if space := _SPACE.match(self._text, self.at):
            self.at = space.end()
        return self._text[self.at : self.at + 1]

    def _expect(self, mark: str) -> None:
        if self._peek() != mark:
            raise json.JSONDecodeError(f"Expecting {mark!r}", self._text, self.at)
        self.at += 1
