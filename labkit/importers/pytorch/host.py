"""The phases of a step, as its host went through them.

A trace names operators, not phases. A few landmarks give their phase away, and the operators between take
theirs from their place: `forward` before the backward pass, and `update` after it. Nothing marks a wait,
which shows only as a gap in the work while a collective runs.
"""

import math
from collections.abc import Iterator

from labkit.importers.chrome import Slice, whole_number
from labkit.importers.imported import INT32_END, Step
from labkit.importers.intervals import Interval, join, overlay, subtract, union
from labkit.importers.pytorch.names import OPERATORS, landmark

_SHORTEST_WAIT = 200  # µs; a shorter gap is the framework's own time between two operators
_BLOCKING = ("c10d::", "_c10d_functional::wait_tensor", "record_param_comms")  # operators that do no work


def phases(step: Step, pieces: list[Slice], has_loader: bool) -> list[Interval]:
    """The phase of each moment in a step, from its slices of work."""
    lane = step.clip(join(_label(pieces)))
    if pieces and not has_loader:
        return overlay(lane, _before_forward(step, pieces))
    return lane


def waits(step: Step, pieces: list[Slice]) -> list[Interval]:
    """When a collective ran, or the worker was otherwise blocked, and no work was done."""
    blocked = union([*step.comm, *_gaps_before_copies(pieces)], "wait")
    gaps = step.clip(subtract(blocked, _working(pieces)))
    return [gap for gap in gaps if gap.end - gap.start >= _SHORTEST_WAIT]


def _label(pieces: list[Slice]) -> Iterator[Interval]:
    """The outermost slices of a step, each with its phase."""
    outermost: list[Slice] = []
    for piece in pieces:
        if not outermost or piece.end > outermost[-1].end:
            outermost.append(piece)
    marked = [landmark(piece.name) for piece in outermost]
    # With gradient accumulation, a forward pass follows every backward pass but the last.
    last_backward = max(
        (place for place, phase in enumerate(marked) if phase == "backward"), default=math.inf
    )
    last_copy = max((place for place, phase in enumerate(marked) if phase == "copy"), default=-1)
    for place, (piece, given) in enumerate(zip(outermost, marked, strict=True)):
        if given:
            phase = given
        elif place < last_backward:
            phase = "forward"
        elif place < last_copy:
            phase = "copy"
        else:
            phase = "update"
        yield Interval(piece.start, piece.end, phase)


def _before_forward(step: Step, pieces: list[Slice]) -> list[Interval]:
    """Where a loop without a DataLoader must be getting its batch."""
    forward = next((piece for piece in pieces if landmark(piece.name) == "forward"), pieces[0])
    updates = (piece for piece in pieces if landmark(piece.name) == "update")
    return subtract([Interval(step.start, forward.start, "data")], updates)


def _working(pieces: list[Slice]) -> list[Interval]:
    """When a step's threads were busy. `forward` is only a label, under which a thread may well block."""
    busy = union(piece for piece in pieces if piece.category in OPERATORS or landmark(piece.name) == "data")
    return subtract(busy, (piece for piece in pieces if piece.name.startswith(_BLOCKING)))


def _gaps_before_copies(pieces: list[Slice]) -> list[Interval]:
    """From a backward pass to DDP's copies of the sums. A gap there is a wait even with no collective."""
    gaps = []
    backward_end = math.inf
    for piece in pieces:
        phase = landmark(piece.name)
        if phase == "backward":
            backward_end = piece.end
        elif phase == "copy" and backward_end < piece.start:
            gaps.append(Interval(backward_end, piece.start))
    return gaps


def batch_size(pieces: list[Slice]) -> int | None:
    """The leading size of the first layer's input, summed over the step's forward passes."""
    total = 0
    counted = False  # the present forward pass
    for piece in pieces:
        if landmark(piece.name) in ("data", "forward"):
            counted = False
        elif piece.args and not counted:
            batch_argument = 1 if piece.name == "aten::embedding" else 0  # an embedding's table comes first
            try:
                shape = piece.args["Input Dims"][batch_argument]
                total += whole_number(shape[0])
            except (LookupError, OverflowError, TypeError, ValueError):
                return None
            counted = True
    return total if 0 < total < INT32_END else None
