"""Cuts a trace into steps, and deals the host's slices out to them."""

import re
from itertools import pairwise

from labkit.importers.chrome import Slice, Thread
from labkit.importers.imported import Step, commonest
from labkit.importers.intervals import starting_between, union
from labkit.importers.pytorch.names import COLLECTIVE_CALLS, OPERATORS, OPTIMIZER_STEP, STEP_MARK, landmark
from labkit.importers.pytorch.transfers import transfer_of

_NUMBERED_MARK = re.compile(rf"{STEP_MARK}\d{{1,15}}")


def find_steps(host: list[Slice], limits: list[str]) -> tuple[list[Step], Thread | None]:
    """The steps, by the best sign of them that the trace has, and the thread that ran them."""
    mark_names = set(filter(_NUMBERED_MARK.fullmatch, {piece.name for piece in host}))
    if marks := [piece for piece in host if piece.name in mark_names]:
        return _marked_steps(marks)

    unmarked = "With no ProfilerStep marks in a trace, steps {} and count from 0."
    if updates := [piece for piece in host if piece.name.startswith(OPTIMIZER_STEP)]:
        limits.append(unmarked.format("end with the optimizer's"))
        last = updates[-1]  # a model can have several optimizers, which step in turn
        ends = [interval.end for interval in union(piece for piece in updates if piece.name == last.name)]
        return _steps_between([host[0].start, *ends]), last.thread

    if fetches := [piece for piece in host if landmark(piece.name) == "data"]:
        limits.append(unmarked.format("start with the DataLoader's batches"))
        thread = commonest(fetch.thread for fetch in fetches)
        starts = [interval.start for interval in union(fetch for fetch in fetches if fetch.thread == thread)]
        return _steps_between([*starts, max(piece.end for piece in host)]), thread
    return [], None


def _marked_steps(marks: list[Slice]) -> tuple[list[Step], Thread]:
    thread = commonest(mark.thread for mark in marks)
    own = [mark for mark in marks if mark.thread == thread]
    steps = [Step(int(mark.name.removeprefix(STEP_MARK)), mark.start, mark.end) for mark in own]
    for step, following in pairwise(steps):
        step.end = min(step.end, following.start)
    return steps, thread


def _steps_between(edges: list[float]) -> list[Step]:
    return [Step(number, start, end) for number, (start, end) in enumerate(pairwise(edges))]


def deal_to_steps(host: list[Slice], steps: list[Step], main_thread: Thread | None) -> list[list[Slice]]:
    """Give each step its collectives, as `step.comm`, and return each step's slices of work."""
    # The backward pass of a GPU has a thread of its own. Other threads only load data or communicate.
    threads = {main_thread} | {piece.thread for piece in host if landmark(piece.name) == "backward"}
    work = []
    for step in steps:
        pieces = []
        for piece in starting_between(host, step.start, step.end):
            if piece.name.startswith(COLLECTIVE_CALLS):
                step.comm.append(transfer_of(piece))
            elif piece.thread in threads and (piece.category in OPERATORS or landmark(piece.name)):
                pieces.append(piece)
        work.append(_without_labels(pieces))
    return work


def _without_labels(pieces: list[Slice]) -> list[Slice]:
    """Leave out what passes for an operator but only names a part of the step, and would hide its phases."""
    landmarks = [piece for piece in pieces if landmark(piece.name)]

    def is_label(piece: Slice) -> bool:
        if landmark(piece.name):
            return False
        return piece.name.startswith(STEP_MARK) or bool(starting_between(landmarks, piece.start, piece.end))

    return [piece for piece in pieces if "::" in piece.name or not is_label(piece)]  # as in `aten::add`


def count_whole_steps(work: list[list[Slice]]) -> int:
    """A step's own event is written before those inside it, so only its update shows that it is whole."""
    for count in range(len(work), 0, -1):
        if any(piece.name.startswith(OPTIMIZER_STEP) for piece in work[count - 1]):
            return count
    return 0
