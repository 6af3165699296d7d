"""Finding the steps in what a script does.

A step ends with an optimizer's `step()`. As a second optimizer's may follow, that is known only when the
next batch is loaded or the next pass begins. In a script with no optimizer, each backward pass makes a step.
"""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from labkit.pytorch.script.link import Link
from labkit.pytorch.script.marks import Mark
from labkit.pytorch.script.memory import MemoryMeter
from labkit.pytorch.script.operations import Operation
from labkit.pytorch.script.phases import Phases
from labkit.pytorch.script.rows import AFTER_FORWARD
from labkit.pytorch.script.samples import Samples
from labkit.pytorch.script.steering import Steering
from labkit.runtime.script.protocol import SharesSamples

_LONGEST_PERIOD = 2000  # switches and transfers; a longer step's spans are written before it ends

NO_LOADER = (
    "With no DataLoader, `data` is all the time before the forward pass, logging too, and a batch that is "
    "fetched later in the step shows as `other`. Samples are the first axis of the model's input."
)
NO_SIZE = "No batch's size could be seen, so a step counts as one sample."
TURNS = "Several optimizers take turns, and each turn counts as a step."


class _End(NamedTuple):
    """How many switches and transfers there were when a step's last update ended."""

    switches: int
    transfers: int


@dataclass
class _Step:
    """What is known so far of the step that is under way."""

    start: Mark
    losses: list[torch.Tensor] = field(default_factory=list)
    optimizers: set[int] = field(default_factory=set)  # their ids
    has_loader: bool = False
    has_forward: bool = False
    has_backward: bool = False
    epoch: int = 0
    lr: Any = math.nan
    end: _End | None = None


class Steps:
    def __init__(self, link: Link, steering: Steering):
        self.phases = Phases(link, steering)
        self.samples = Samples(link.start.rank)
        self.memory = MemoryMeter(link)
        self.has_optimizer = False
        self._link = link
        self._steering = steering
        self._step: _Step | None = None  # None before the first
        self._loaders_epoch = 0  # of the loader that was last read
        self._optimizers: dict[int, None] = {}  # the ids of those that have stepped, in order

    @property
    def is_between_passes(self) -> bool:
        """Whether the step has begun its first forward pass, and not its first backward one."""
        return self._step is not None and self._step.has_forward and not self._step.has_backward

    def load(self, loader: int, epoch: int) -> None:
        step = self._begin_work()
        step.has_loader = True
        self._loaders_epoch = epoch
        self.samples.note_reading(loader)
        self.phases.enter("data")
        self._stop_if_overdue(step)

    def begin_forward(self, module: torch.nn.Module, first_input: torch.Tensor | None) -> None:
        step = self._begin_work()
        if not self.samples.is_training(module):
            self.samples.note_validation()
            self.phases.enter("validate")
            self._stop_if_overdue(step)
            return
        if not (step.has_loader or step.has_forward):
            self.phases.stretch("data")
            self.phases.delay("data")
        step.has_forward = True
        step.epoch = self._loaders_epoch
        self.samples.note_forward(module, first_input)
        self.samples.sharing.begin_forward(first_input)
        self.phases.enter("forward")

    def end_forward(self) -> None:
        self.samples.sharing.end_forward()
        self.phases.enter("other" if self.phases.current == "validate" else AFTER_FORWARD)

    def backward(self, loss: torch.Tensor | None, in_closure: bool) -> None:
        """An optimizer may call its closure many times, for the same batch."""
        step = self._begin_work(is_backward=True)
        if not step.has_forward and self.phases.current == "other":  # as within a compiled function
            self.phases.rename("forward")
        step.has_backward = True
        self.samples.note_backward()
        if loss is not None and not (in_closure and step.losses) and not self.phases.marks.is_capturing():
            step.losses.append(loss.detach().to("cpu", non_blocking=True, copy=True))
        self.memory.note_peak(self.phases.marks.gpu)
        self.phases.enter("backward")

    def updated(self, optimizer: torch.optim.Optimizer | None) -> None:
        """With None, a loss scaler has had its turn, and may have skipped the update."""
        step = self._step
        if step is None or (optimizer is None and step.end):
            return
        self.phases.enter("other")
        step.end = _End(len(self.phases.switches), len(self.phases.transfers))
        if optimizer is None:
            return
        if not step.optimizers:
            step.lr = self._rate_of(optimizer)
        step.optimizers.add(id(optimizer))
        self._optimizers[id(optimizer)] = None
        self.memory.count(self.samples.model, optimizer, self.phases.marks.gpu)
        # A pipeline's later stages begin a step by waiting for the first, so it is here that all must stop.
        if id(optimizer) == next(reversed(self._optimizers)):
            self._steering.after_step(self._link.step)

    def note_call(self, operation: Operation) -> None:
        self.samples.sharing.note(operation, self.is_between_passes)
        self._write_if_long()
        self.phases.stretch(self.phases.current)  # so that a straggler makes its call late

    def _write_if_long(self) -> None:
        """Outside any step it is the clock that tells, as the script may never take one."""
        phases = self.phases
        is_long = len(phases.switches) + len(phases.transfers) > _LONGEST_PERIOD
        is_due = self._step is None and self._link.time() > phases.switches[0].mark + 1
        if (is_long or is_due) and not (self._step and self._step.end):
            self._write_spans()

    def finish(self, failed: bool) -> None:
        if self._step and (self._step.end or (self._ends_without_optimizer() and not failed)):
            self._close(self._step)
        self._write_spans()
        if not failed:  # after a failure the GPU may never finish
            self.phases.marks.synchronize()
        self.phases.write(at_the_end=True)

    def _begin_work(self, is_backward: bool = False) -> _Step:
        if self._step is None:
            self._write_spans()
            self._link.step = self._link.start.attempt.first_step
            self._step = _Step(self.phases.switches[0].mark)
        elif self._step.end or (self._ends_without_optimizer() and not is_backward):
            self._close(self._step)
            self._steering.after_step(self._link.step - 1)
        else:
            self._write_if_long()
        return self._step

    def _stop_if_overdue(self, step: _Step) -> None:
        """A long validation, or a last test, has no step's end at which to stop."""
        if not step.has_forward:
            self._steering.stop_if_overdue()

    def _ends_without_optimizer(self) -> bool:
        return self._step is not None and self._step.has_backward and not self.has_optimizer

    def _close(self, step: _Step) -> None:
        phases, link = self.phases, self._link
        if step.end is None:
            phases.enter("other")
            step.end = _End(len(phases.switches), len(phases.transfers))
            self.memory.count(self.samples.model, None, phases.marks.gpu)
        takes_turns = len(self._optimizers) > len(step.optimizers) > 0
        period = phases.cut(link.step, *step.end)
        samples = self.samples.take(may_reuse_batch=takes_turns)
        period.samples = 1 if samples is None else samples
        period.start, period.losses, period.epoch, period.lr = step.start, step.losses, step.epoch, step.lr
        period.guesses_data = not step.has_loader
        phases.write()

        if not step.has_loader and step.has_forward and self.has_optimizer:
            link.note(NO_LOADER)
        if samples is None:
            link.note(NO_SIZE)
        if len(step.optimizers) == 1 and step.optimizers != {next(reversed(self._optimizers))}:
            link.note(TURNS)
        if self.samples.sharing.ranks > 1:
            link.post_once(SharesSamples())
        link.step += 1
        self._step = _Step(period.switches[-1].mark, epoch=step.epoch)

    def _write_spans(self) -> None:
        phases = self.phases
        phases.enter(phases.current)
        phases.cut(self._link.step, len(phases.switches), len(phases.transfers))
        phases.write()

    def _rate_of(self, optimizer: torch.optim.Optimizer) -> Any:
        rate = optimizer.param_groups[0].get("lr")
        if isinstance(rate, torch.Tensor) and not self.phases.marks.is_capturing():
            return rate.detach().to("cpu", non_blocking=True, copy=True)
        return rate if isinstance(rate, int | float) else math.nan
