"""The Chrome trace format, which both profilers write. Of each event, only the essentials are kept."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from labkit.importers.files import TextFile
from labkit.importers.trace_json import TraceJson

Thread = tuple[Any, Any]  # pid, tid


class Slice(NamedTuple):
    """Something that took time, in µs on the file's clock."""

    start: float
    end: float
    name: str
    category: str
    thread: Thread
    correlation: int | None  # shared by a GPU kernel and the call that launched it
    args: dict[str, Any] | None


@dataclass
class Trace:
    path: Path
    cut_off: bool
    header: dict[str, Any]  # all but the events
    slices: list[Slice]  # by start; a parent comes before its children


def is_trace(file: TextFile) -> bool:
    """A trace is a list of events, or an object that holds one."""
    if re.match(rb'\s*\[\s*\{\s*"', file.utf8):
        return b'"ph"' in file.utf8
    return bool(re.match(rb'\s*\{\s*"', file.utf8)) and b'"traceEvents"' in file.utf8


def read_trace(file: TextFile, keep_args: re.Pattern[str]) -> Trace:
    """Arguments are most of a trace, so only the slices whose names match `keep_args` keep theirs."""
    source = TraceJson(file, keep_args)
    builder = _SliceBuilder(keep_args)
    for event in source.events():
        try:
            builder.add(event)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise source.event_error("an event needs a name, and numbers for its times (ts, dur)") from None
    slices = builder.slices
    slices.sort(key=attrgetter("end"), reverse=True)  # of two that start together, the longer is the parent
    slices.sort(key=attrgetter("start"))
    return Trace(file.path, source.cut_off, source.header(), slices)


def whole_number(value: Any) -> int:
    """`int(value)`, for a value in a trace. As a float, 1e999999999 overflows and is not written out."""
    return int(float(value) if isinstance(value, Decimal) else value)


class _Labels(NamedTuple):
    name: str
    category: str
    thread: Thread
    keeps_args: bool


class _SliceBuilder:
    """Makes a slice of each complete event ("X"), and of each pair of a beginning and an end ("B", "E")."""

    def __init__(self, keep_args: re.Pattern[str]):
        self.slices: list[Slice] = []
        self._begun: dict[Thread, list[dict[str, Any]]] = defaultdict(list)

        @cache  # a million slices have few labels among them, and share one copy of each
        def labels(name: str, category: str | None, pid: Any, tid: Any) -> _Labels:
            return _Labels(name, (category or "").lower(), (pid, tid), bool(keep_args.match(name)))

        self._labels = labels

    def add(self, event: dict[str, Any]) -> None:
        kind = event.get("ph")
        if kind == "X":
            start = float(event["ts"])
            self._add_slice(event, start, start + float(event["dur"]))
        elif kind in ("B", "E"):
            begun = self._begun[event.get("pid"), event.get("tid")]
            if kind == "B":
                begun.append(event)
            elif begun:
                beginning = begun.pop()
                self._add_slice(beginning, float(beginning["ts"]), float(event["ts"]))

    def _add_slice(self, event: dict[str, Any], start: float, end: float) -> None:
        if not math.isfinite(end - start):
            raise ValueError
        if end < start:  # PyTorch's mark for what was still running when the profiler stopped
            return
        name, category, thread, keeps_args = self._labels(
            event["name"], event.get("cat") or None, event.get("pid"), event.get("tid")
        )
        args = event.get("args") or {}
        correlation = args.get("correlation")
        if not isinstance(correlation, int):
            correlation = None
        self.slices.append(
            Slice(start, end, name, category, thread, correlation, args if keeps_args else None)
        )
