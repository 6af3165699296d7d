"""Noting a script's calls where its agent can read them, so that a hang can be explained."""

import os
import sys
import threading
from collections import Counter
from functools import lru_cache
from types import FrameType

from labkit.pytorch.script.operations import Operation
from labkit.runtime.script.call_log import CallWriter
from labkit.runtime.script.lines import scripts_line
from labkit.runtime.script.protocol import CALLS_FILE, Call, Channel, Start

_LONGEST_REASON = 200  # characters


class CallNotes:
    """Any thread may add a call. Each method that does returns the call's number."""

    def __init__(self, start: Start):
        self._rank = start.rank
        self._log = CallWriter(start.shared_folder / CALLS_FILE)
        self._everyone = Channel("groups", _as_bits(tuple(range(int(os.environ["WORLD_SIZE"])))))
        self._counts: Counter[Channel] = Counter()
        self._lock = threading.Lock()
        self.wait_for = self._log.wait_for

    def add_operation(self, operation: Operation) -> int:
        """A receive from anyone fits no channel. It gets one of its own, in which nobody can be late."""
        name, ranks = operation.group.group_name, operation.ranks
        channel = Channel(name, _as_bits(ranks))
        if operation.name in ("send", "recv"):
            other = ranks[operation.peer] if operation.peer >= 0 else self._rank
            ends = (self._rank, other) if operation.name == "send" else (other, self._rank)
            channel = Channel(f"{name} {ends} {operation.arguments['tag']}", _as_bits(ends), is_pair=True)
        return self._add(channel, operation.pytorchs_name, operation.terms(), operation.nbytes)

    def add_new_group(self, function: str) -> int:
        return self._add(self._everyone, function, "", 0)

    def _add(self, channel: Channel, name: str, terms: str, nbytes: int) -> int:
        # A GPU's backward pass has a thread of its own, on which none of the script's lines are.
        frame = scripts_line(sys._getframe()) or scripts_line(_main_threads_frame())
        error = sys.exception()
        handling = (
            f"{type(error).__name__}: {error}"[:_LONGEST_REASON] if isinstance(error, Exception) else ""
        )
        with self._lock:
            call = Call(channel, self._counts[channel], name, terms, nbytes, frame, handling)
            self._counts[channel] += 1
            return self._log.add(call)


def _main_threads_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


@lru_cache(maxsize=1024)
def _as_bits(ranks: tuple[int, ...]) -> int:
    return sum(1 << rank for rank in set(ranks))
