"""What was seen of one step, and the rows that it becomes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from labkit.pytorch.script.marks import Mark, Marks
from labkit.record.tables import CallRow, Row, SpanRow, StepRow

AFTER_FORWARD = "after forward"  # from a module's return; it is the loss, or else something else
_LONGEST_LOSS = 1e-3  # seconds that count as a loss however quick the module was


@dataclass(slots=True, eq=False)
class Transfer:
    """A collective, a send or a receive. The fields are as in `CallRow`."""

    name: str
    nbytes: int
    group: str
    peer: int
    number: int  # in the log of calls
    called: Mark
    waited: Mark | None = None
    ended: Mark | None = None


class Switch(NamedTuple):
    """The script went into this phase: at the `mark`, or if it was held up, `after` these had ended."""

    mark: Mark
    phase: str
    after: Sequence[Transfer] = ()


@dataclass
class Period:
    """A step; or, with no `samples`, time in which none ended."""

    switches: list[Switch]  # the last of them is its end
    step: int
    transfers: list[Transfer] = field(default_factory=list)
    start: Mark | None = None  # of the step, which may have begun in an earlier period
    samples: int | None = None
    losses: list[Any] = field(default_factory=list)  # tensors on the host
    epoch: int = 0
    lr: Any = math.nan
    guesses_data: bool = False  # no DataLoader was seen in it

    def marks(self) -> Iterator[Mark]:
        """Those that may be the last to pass."""
        yield self.switches[-1].mark
        for transfer in self.transfers:
            yield from (mark for mark in (transfer.waited, transfer.ended) if mark is not None)


def rows_of(period: Period, rank: int, marks: Marks) -> Iterator[Row]:
    times = _times(period.switches, marks)
    phases = _with_losses([switch.phase for switch in period.switches[:-1]], times)
    phases = _labelled(phases, period.guesses_data)
    for phase, run in groupby(range(len(phases)), key=phases.__getitem__):  # neighbours of one phase join
        places = list(run)
        start, end = times[places[0]], times[places[-1] + 1]
        if phase != "other" and end > start:
            yield SpanRow("worker", rank, "main", period.step, phase, start, end, 0, "", -1)

    for transfer in period.transfers:
        name, nbytes = transfer.name, transfer.nbytes
        called = marks.time_of(transfer.called)
        waited = math.nan if transfer.waited is None else marks.time_of(transfer.waited)
        ended = times[-1] if transfer.ended is None else marks.time_of(transfer.ended)
        yield CallRow(rank, period.step, name, nbytes, transfer.group, transfer.peer, called, waited)
        if ended > called:
            yield SpanRow("worker", rank, "comm", period.step, name, called, ended, nbytes, "", -1)

    if period.samples is not None:
        loss = sum(map(float, period.losses)) if period.losses else math.nan
        start = marks.time_of(period.start)
        yield StepRow(
            rank, period.step, period.epoch, start, times[-1], period.samples, loss, float(period.lr)
        )
    marks.count_from(period.switches[-1].mark)


def _times(switches: list[Switch], marks: Marks) -> list[float]:
    times = []
    for switch in switches:
        ends = [transfer.ended for transfer in switch.after if transfer.ended is not None]
        times.append(max(map(marks.time_of, [switch.mark, *ends])))
    for place in reversed(range(len(times) - 1)):  # an end may be noted a little late, on another thread
        times[place] = min(times[place], times[place + 1])
    return times


def _with_losses(phases: list[str], times: list[float]) -> list[str]:
    """The loss is part of the forward pass. But what takes longer than the model is more likely `other`."""
    seconds = dict.fromkeys(["forward", AFTER_FORWARD], 0.0)
    for phase, (start, end) in zip(phases, pairwise(times), strict=True):
        if phase in seconds:
            seconds[phase] += end - start
    is_loss = seconds[AFTER_FORWARD] < max(seconds["forward"], _LONGEST_LOSS)
    return [("forward" if is_loss else "other") if phase == AFTER_FORWARD else phase for phase in phases]


def _labelled(phases: list[str], guesses_data: bool) -> list[str]:
    """Some phases can be told only from what follows them.

    With no DataLoader, `data` is the time before the forward pass:

    >>> _labelled(["other", "wait", "other", "forward", "backward", "other"], guesses_data=True)
    ['data', 'wait', 'data', 'forward', 'backward', 'other']

    A pass without gradients is validation, and so is the loading of its batch. But if that batch is then
    trained on, the pass was a teacher's:

    >>> _labelled(["data", "validate", "data", "validate", "forward", "backward"], guesses_data=False)
    ['validate', 'validate', 'data', 'forward', 'forward', 'backward']
    """
    if guesses_data:
        first = phases.index("forward") if "forward" in phases else 0
        phases = _validation_as_one(phases)
        return ["data" if phase == "other" else phase for phase in phases[:first]] + phases[first:]
    starts = [place for place, phase in enumerate(phases) if phase == "data"]
    labelled = []
    for start, stop in pairwise([0, *starts, len(phases)]):
        of_batch = phases[start:stop]
        renamed = {}
        if "forward" in of_batch:
            renamed = {"validate": "forward"}
        elif "validate" in of_batch:
            renamed = {"data": "validate"}
        labelled += [renamed.get(phase, phase) for phase in of_batch]
    return _validation_as_one(labelled)


def _validation_as_one(phases: list[str]) -> list[str]:
    """What lies between two of its passes, such as a metric, is part of it."""
    neighbours = zip(["", *phases], phases, [*phases[1:], ""], strict=False)
    return ["validate" if each == ("validate", "other", "validate") else each[1] for each in neighbours]
