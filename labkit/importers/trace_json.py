"""A trace's JSON, parsed by ijson one event at a time.

That takes a fraction of the memory of `json.loads`, and a file that stops short still gives all that came
before the cut. ijson is strict and reports no positions, so this file mends what profilers write wrongly,
and finds the line and column of a fault. To save time, it also keeps unused arguments from the parser.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import InvalidOperation
from itertools import islice
from typing import Any

import ijson

from labkit.errors import DataError
from labkit.importers.files import TextFile, strip_end

_PIECE_BYTES = 8192  # the events of one piece are built together, and few at once is quickest
_SCREEN_BYTES = 2048  # under half of the 4,300 digits that Python converts to an integer
_MOST_OPEN_BRACKETS = 100  # in one screened block that closes none
_PARSE_ERRORS = (ijson.JSONError, InvalidOperation, UnicodeError)

_BARE_LIST = re.compile(rb"\s*\[")
_NAMED_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
_LAST_OBJECT_OF_LIST = re.compile(rb"\}[\s,]*\]")
_SEPARATORS = re.compile(rb"[\s,:]*")

# PyTorch leaves control characters in names unescaped.
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
# Python's `json` writes these, and JSON has no such numbers. An empty list is as unusable, and is valid.
_NOT_FINITE = [re.compile(word + rb"(?=\s*[,\]}])") for word in (b"NaN", b"Infinity")]
# It also writes a path's undecodable bytes as the second half of a surrogate pair, with no first half.
_LONE_SURROGATE = re.compile(rb"\\u[dD][c-fC-F](?<!\\u[dD][89abAB]..\\u..)")
# On Windows, PyTorch 1.9 to 2.0 leaves a path's backslashes unescaped: an odd number, which escape nothing.
_BARE_BACKSLASH = re.compile(rb'\\(?<!\\\\)(?:\\\\)*+(?!["\\/bfnrt]|u[0-9a-fA-F]{4})')
_COMMA_BEFORE_END = re.compile(rb",(?=\s*\}\Z)")


class TraceJson:
    """Read `events()` to their end, and then the `header()`. Fractions come as `Decimal`.

    ijson's `use_float` would refuse integers of more than 63 bits, which MXNet's thread ids are.
    """

    def __init__(self, file: TextFile, keep_args: re.Pattern[str]):
        self._skip = _unused_args(keep_args)
        self.cut_off = file.cut_off
        self._path = file.path
        self._text = file.utf8
        bare_list = _BARE_LIST.match(self._text)
        opening = bare_list or _NAMED_LIST.search(self._text)
        self._prefix = "item" if bare_list else "traceEvents.item"  # ijson's name for the events
        self._events_start = opening.end() if opening else 0
        self._events_end = self._events_start  # how far ijson had read when it gave the last good event
        self._events_read = 0

    def events(self) -> Iterator[Any]:
        self._refuse_extremes()
        list_ends = _mend(self._text)
        # Stopping there too makes `_events_end` exact once the last event is read.
        stops = sorted({*_regular_stops(len(self._text)), *list_ends})
        reader = _Reader(self._text, stops, self._skip)
        try:
            for event in ijson.items(reader, self._prefix):
                yield event
                self._events_end = reader.position
                self._events_read += 1
        except _PARSE_ERRORS as error:
            if not reader.ran_out:
                raise self._syntax_error(error, near=reader.position) from None
            self.cut_off = True

    def header(self) -> dict[str, Any]:
        """All but the events. PyTorch writes part of it before them, and part after."""
        rest = self._text[: self._events_start] + self._text[self._events_end :]
        members = {}
        with suppress(*_PARSE_ERRORS):  # the file was cut off
            for name, value in ijson.kvitems(_Reader(rest, _regular_stops(len(rest))), ""):
                members[name] = value
        return members

    def event_error(self, problem: str) -> DataError:
        """An error that gives the place of the event that `events()` gave last."""
        reader = self._exact_reader(near=self._events_end)
        previous_end = self._events_start
        with suppress(*_PARSE_ERRORS):  # in arguments that the first reading passed over
            for _ in islice(ijson.items(reader, self._prefix), self._events_read):
                previous_end = reader.position
        return self._error_after(previous_end, problem)

    def _syntax_error(self, error: Exception, near: int) -> DataError:
        reader = self._exact_reader(near)
        good_end = 0
        is_complete = False
        with suppress(*_PARSE_ERRORS):
            for prefix, token, _ in ijson.parse(reader):
                good_end = reader.position
                is_complete = prefix == "" and token in ("end_map", "end_array")
        if is_complete:
            return self._error_after(
                good_end, "more follows the end of the trace; give each trace its own file"
            )
        reason = "a number is too large"
        if not isinstance(error, InvalidOperation):
            reason = str(error).partition("\n")[0].rstrip(".")
        return self._error_after(good_end, f"this is not JSON ({reason})")

    def _refuse_extremes(self) -> None:
        """An endless number would crash ijson, and endless nesting would take all memory."""
        for start in range(0, len(self._text) - _SCREEN_BYTES, _SCREEN_BYTES):
            block = self._text[start : start + _SCREEN_BYTES]
            if b"}" in block or b"]" in block:
                continue
            if block.isdigit() or block.count(b"{") + block.count(b"[") > _MOST_OPEN_BRACKETS:
                raise self._error_after(start, "this value is too long or too deeply nested")

    def _exact_reader(self, near: int) -> "_Reader":
        """A reader that goes byte by byte from shortly before `near`."""
        slow_from = max(near - 2 * _PIECE_BYTES, 1)
        return _Reader(self._text, [*_regular_stops(slow_from), *range(slow_from, near + 1)], self._skip)

    def _error_after(self, position: int, problem: str) -> DataError:
        if separators := _SEPARATORS.match(self._text, position):
            position = separators.end()
        line = self._text.count(b"\n", 0, position) + 1
        line_start = self._text.rfind(b"\n", 0, position) + 1
        column = len(self._text[line_start:position].decode(errors="replace")) + 1
        return DataError(f"{self._path}, line {line}, column {column}: {problem}.")


class _Reader:
    """A file for ijson, whose reads end at `stops`, so that `position` tells how far the parser has come.

    Of what matches `skip`, the parser sees only the first group.
    """

    def __init__(self, text: bytearray, stops: Iterable[int], skip: re.Pattern[bytes] | None = None):
        self.position = 0
        self.ran_out = False
        self._text = text
        self._stops = iter(stops)
        self._skip = skip

    def read(self, size: int) -> bytes:
        if size == 0:  # ijson asks whether this is a file of bytes
            return b""
        start = self.position
        self.position = next(self._stops, start + _PIECE_BYTES)
        piece = bytes(self._text[start : self.position])
        self.ran_out = not piece
        if self._skip:
            piece = b"".join(self._skip.split(piece))  # as `sub(rb"\1", piece)` does, but quicker
        return piece.translate(_CONTROLS_TO_SPACES)


def _unused_args(keep_args: re.Pattern[str]) -> re.Pattern[bytes]:
    """The arguments of PyTorch's operators, but for those whose names match `keep_args`.

    They are most of a trace, and ijson cannot be told to pass over them. An event that is laid out in
    another way does not match, and is merely parsed in full.
    """
    event_up_to_args = rf'"cpu_op", ?"name": ?"(?!{keep_args.pattern})[^"]*+",[^{{]*+(?<="args": )\{{'
    args = r"[^}]*+"
    next_event = r'\}\s*\},\s*\{\s*"ph"'
    return re.compile(f"({event_up_to_args}){args}(?={next_event})".encode())


def _regular_stops(end: int) -> range:
    return range(_PIECE_BYTES, end, _PIECE_BYTES)


def _mend(text: bytearray) -> list[int]:
    """Make `text` strict JSON without moving anything. Returns where each list's last object ends."""
    strip_end(text, b" \t\r\n")  # a token that was cut must end the file, or it would be a syntax error
    for pattern in _NOT_FINITE:
        for start, end in _spans(pattern, text):
            if text[start - 1] == ord("-"):
                start -= 1
            text[start:end] = b"[]".ljust(end - start)
    if b"\\" in text:  # seldom so, and far quicker to rule out
        for start, _ in _spans(_BARE_BACKSLASH, text):
            text[start] = ord("/")
        for start, end in _spans(_LONE_SURROGATE, text):
            text[start:end] = b"\\uff"
    text[-_PIECE_BYTES:] = _COMMA_BEFORE_END.sub(b" ", text[-_PIECE_BYTES:])
    list_ends = []
    for start, end in _spans(_LAST_OBJECT_OF_LIST, text):
        text[start:end] = text[start:end].replace(b",", b" ")  # Chrome allows a comma after the last event
        list_ends.append(start + 1)
    return list_ends


def _spans(pattern: re.Pattern[bytes], text: bytearray) -> list[tuple[int, int]]:
    return [match.span() for match in pattern.finditer(text)]
