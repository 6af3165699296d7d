"""What a rank prints or logs goes up with its rows, and comes out in the caller."""

import logging
import sys
from collections.abc import Iterable
from typing import Any, TextIO

from labkit.comm.work import current_lane
from labkit.record.events import Output


def capture_output() -> None:
    """In a process that runs ranks. Its other threads print and log as they did."""
    if not isinstance(sys.stdout, _RankStream):
        sys.stdout = _RankStream(sys.stdout, "stdout")
    if not isinstance(sys.stderr, _RankStream):
        sys.stderr = _RankStream(sys.stderr, "stderr")
    # Python gives this handler what no other takes. So a rank's own `basicConfig` still works.
    if not isinstance(logging.lastResort, _RankLog):
        logging.lastResort = _RankLog(logging.lastResort)


def show_output(outputs: Iterable[Output]) -> None:
    """In the caller, whose own logging decides what to show, and where."""
    for channel, text, level, _ in outputs:
        if level is not None:
            logging.getLogger(channel).log(level, "%s", text)
        elif stream := getattr(sys, channel):  # a program with no console has none
            stream.write(text)


class _RankStream:
    def __init__(self, stream: TextIO, channel: str):
        self._stream = stream
        self._channel = channel

    def write(self, text: str) -> int:
        recorder = current_lane().recorder
        if recorder is None:  # it is not a rank that prints
            return self._stream.write(text)
        recorder.output.append(Output(self._channel, text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _RankLog(logging.Handler):
    def __init__(self, usual: logging.Handler | None):
        super().__init__()
        self._usual = usual

    def emit(self, entry: logging.LogRecord) -> None:
        if recorder := current_lane().recorder:
            recorder.output.append(Output(entry.name, self.format(entry), entry.levelno))
        elif self._usual and entry.levelno >= self._usual.level:
            self._usual.handle(entry)
