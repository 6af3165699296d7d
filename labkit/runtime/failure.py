"""Why a run cannot go on, in a form that crosses processes.

Frames travel as file names and line numbers. Only the caller can show their text, since only it has
the source of a notebook's cells.
"""

import contextlib
import linecache
import os
import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType

from labkit.comm.endpoint import name_of, role_and_rank
from labkit.errors import RunError

Frame = tuple[str, int, str]  # file, line, function

_PACKAGE = Path(__file__).parent.parent
_RUNTIME = str(_PACKAGE / "runtime")
_MOST_LINES = 12  # of a deadlock's report


@dataclass
class Failure:
    """An exception on a rank."""

    address: int
    reason: str
    frames: list[Frame] = field(default_factory=list)
    secondary: bool = False  # likely the echo of another rank's end, so not the one to report

    @classmethod
    def of(cls, address: int, error: BaseException, secondary: bool = False) -> "Failure":
        frames = [(f.filename, f.lineno or 0, f.name) for f in traceback.extract_tb(error.__traceback__)]
        reason = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        return cls(address, reason, [f for f in frames if not f[0].startswith(_RUNTIME)], secondary)

    def error(self, workers: int) -> RunError:
        lines = traceback.StackSummary.from_list([(*frame, None) for frame in self.frames]).format()
        text = "".join(["Traceback (most recent call last):\n", *lines, self.reason]) if lines else ""
        return blame(self.address, workers, f"failed with {self.reason.splitlines()[0]}", text)


def blame(address: int, workers: int, what: str, details: str = "") -> RunError:
    """An error whose sentence starts with the rank at fault."""
    sentence = f"{name_of(address, workers).capitalize()} {what.rstrip('.')}."
    return RunError(sentence, *role_and_rank(address, workers), details)


@dataclass
class Stall:
    """A lane that is blocked."""

    address: int
    peer: int | None
    wants: str  # with {} where the peer's name goes
    place: Frame | None

    def describe(self, workers: int) -> str:
        peer = "anyone" if self.peer is None else name_of(self.peer, workers)
        text = f"{name_of(self.address, workers)} waits for {self.wants.format(peer)}"
        if self.place is None:
            return text
        file, line, function = self.place
        source = linecache.getline(file, line).strip()
        return f"{text}, in {function} at line {line} of {Path(file).name}" + (
            f": {source}" if source else ""
        )


def place_of(frame: FrameType | None) -> Frame | None:
    """The line of a stack to show: the innermost that the user wrote, else the innermost of an algorithm."""
    stack = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)]
    outermost = max((i for i, place in enumerate(stack) if place[0].startswith(_RUNTIME)), default=0)
    plumbing = (_RUNTIME, str(_PACKAGE / "comm" / "channel.py"))
    places = [place for place in stack[:outermost] if not place[0].startswith(plumbing)]
    return next(iter([*filter(_is_users, places), *places]), None)


def _is_users(place: Frame) -> bool:
    return not place[0].startswith((str(_PACKAGE) + os.sep, "<frozen", contextlib.__file__))


def deadlock(stalls: list[Stall], finished: set[int], workers: int) -> RunError:
    """Say who waits for whom, and where. A wait on a rank that has returned comes first: it is the cause."""
    lanes = defaultdict(list)
    for stall in stalls:
        lanes[stall.address].append(stall)
    # An idle server, or a lane that waits only for its own rank's other lane, explains nothing.
    stalls = [s for s in stalls if s.peer is not None or (s.address < workers and len(lanes[s.address]) == 1)]
    stalls = stalls or [waits[0] for waits in lanes.values()]
    stalls = [stall for stall in stalls if stall.place and _is_users(stall.place)] or stalls
    stalls.sort(key=lambda stall: (stall.peer not in finished, stall.address))
    lines = [
        stall.describe(workers)
        + (f" ({name_of(stall.peer, workers)} has returned)" if stall.peer in finished else "")
        for stall in stalls[:_MOST_LINES]
    ]
    if len(stalls) > _MOST_LINES:
        lines.append(f"and {len(stalls) - _MOST_LINES} more")
    return RunError(
        f"Deadlock: {lines[0]}.", *role_and_rank(stalls[0].address, workers), "\n".join(lines[1:])
    )


MESSAGE = "a message from {}"
RECEIPT = "{} to receive its message"
LANE = "a function that it spawned"
