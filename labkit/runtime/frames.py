"""Which lines of a rank's stack to show the user.

Frames travel as file names and line numbers. Only the caller can show their text, since only it has
the source of a notebook's cells.
"""

import contextlib
import os
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
_HIDDEN = (str(_PACKAGE / "runtime") + os.sep, str(_PACKAGE / "transport") + os.sep)
_CHANNEL = str(_PACKAGE / "comm" / "channel.py")  # every wait for a message is in here, so it tells nothing


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_hidden(self) -> bool:
        return self.file.startswith(_HIDDEN)

    @property
    def is_users(self) -> bool:
        return not self.file.startswith((str(_PACKAGE) + os.sep, "<frozen", contextlib.__file__))


def frames_of(error: BaseException) -> list[Frame]:
    """Its traceback, without the runtime and the transport."""
    entries = traceback.extract_tb(error.__traceback__)
    frames = [Frame(entry.filename, entry.lineno or 0, entry.name) for entry in entries]
    return [frame for frame in frames if not frame.is_hidden]


def where_blocked(innermost: FrameType | None) -> Frame | None:
    """The line of a stack to show: the innermost that the user wrote, else the innermost of an algorithm."""
    stack = [
        Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        for frame, line in traceback.walk_stack(innermost)
    ]
    while stack and not stack[-1].is_hidden:  # what started the lane: Dask, or Python's threading
        stack.pop()
    shown = [frame for frame in stack if not frame.is_hidden and frame.file != _CHANNEL]
    candidates = [frame for frame in shown if frame.is_users] or shown
    return candidates[0] if candidates else None
