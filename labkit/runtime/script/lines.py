"""Which line of a script to name, and how."""

import linecache
import sysconfig
import traceback
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import FrameType

from labkit.runtime.frames import Frame

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


@cache
def is_scripts_own(file: str) -> bool:
    """Whether the user wrote it: it is not labkit's, Python's or an installed package's."""
    is_library = "-packages" in file or file.startswith((_STANDARD_LIBRARY, "<eval_with_key"))
    return Frame(file, 0, "").is_users and not is_library


def scripts_line(frame: FrameType | None) -> Frame | None:
    """The innermost of a stack's lines that is the script's own."""
    while frame and not is_scripts_own(frame.f_code.co_filename):
        frame = frame.f_back
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


def last_own(frames: Sequence[Frame]) -> Frame | None:
    """The same, of a traceback. For a script that pip has installed, it is the last of all."""
    candidates = [frame for frame in frames if is_scripts_own(frame.file)] or frames
    return candidates[-1] if candidates else None


def at(frame: Frame | None) -> str:
    """Words to add to a sentence, such as " at line 7 of train.py (`loss.backward()`)"."""
    if frame is None:
        return ""
    linecache.checkcache(frame.file)  # it may have been edited since an earlier run
    source = linecache.getline(frame.file, frame.line).strip()
    return f" at line {frame.line} of {Path(frame.file).name}" + (f" (`{source}`)" if source else "")


def as_traceback(frames: Sequence[Frame]) -> str:
    """Without the frames of labkit's wrappers."""
    kept = [frame for frame in frames if frame.is_users and not frame.file.endswith("eval_frame.py")]
    shown = [traceback.FrameSummary(*frame) for frame in kept]
    return "".join(["Traceback (most recent call last):\n", *traceback.format_list(shown)]) if shown else ""
