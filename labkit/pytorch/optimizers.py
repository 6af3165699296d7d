"""The user's optimizer and scheduler on one rank. `shares` has the updates themselves."""

import warnings
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau

from labkit.device import Array
from labkit.errors import ConfigError
from labkit.nn.own_optimizer import Groups, OptimizerShare, OwnOptimizer
from labkit.pytorch.hooks import take_hooks
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.shares import PiecesShare, WholeShare, pieces_of_state
from labkit.pytorch.tensors import as_tensor
from labkit.pytorch.work import Work

_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in "SGD Adam AdamW Adamax Adadelta Adagrad ASGD NAdam RAdam RMSprop Rprop".split()  # noqa: SIM905
}


class Named(NamedTuple):
    """Makes the optimizer of PyTorch's that has one of labkit's names. Its rate is 1, to be multiplied."""

    name: str
    momentum: float
    wd: float

    def make(self, parameters: list[torch.nn.Parameter]) -> torch.optim.Optimizer:
        if self.name in ("sgd", "nag"):
            nesterov = self.name == "nag" and self.momentum > 0
            return torch.optim.SGD(parameters, 1.0, self.momentum, weight_decay=self.wd, nesterov=nesterov)
        kind = torch.optim.Adam if self.name == "adam" else torch.optim.AdamW
        return kind(parameters, 1.0, betas=(self.momentum, 0.999), weight_decay=self.wd)


NAMED = ("sgd", "nag", "adam", "adamw")


def make_optimizer(work: Work) -> tuple[torch.optim.Optimizer, Any]:
    """And its scheduler, or None."""
    make: Any = work.optimizer
    if isinstance(make, Named | type):
        parameters = [parameter for parameter in work.parameters().values() if parameter.requires_grad]
        made = make.make(parameters) if isinstance(make, Named) else make(parameters)
    else:
        made = make(work.module)
    optimizer, scheduler = made if isinstance(made, tuple | list) and len(made) == 2 else (made, None)
    if not isinstance(optimizer, torch.optim.Optimizer) or not (
        scheduler is None or hasattr(scheduler, "step")
    ):
        raise ConfigError("optimizer: the function should return an optimizer, or (optimizer, scheduler).")
    if isinstance(scheduler, ReduceLROnPlateau):
        raise ConfigError(
            "optimizer: a scheduler is stepped at every step, and ReduceLROnPlateau needs a metric. "
            "Use a callback that reads state.validation_loss and calls state.set(lr=...)."
        )
    return optimizer, scheduler


def is_elementwise(optimizer: torch.optim.Optimizer, recipe: Recipe) -> bool:
    """Whether it can be cut anywhere. A subclass or a hook might look at whole tensors, or at all of them."""
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return type(optimizer) in _ELEMENTWISE and not (has_hooks or recipe.hooks_need_sum)


def base_rate(optimizer: torch.optim.Optimizer) -> float:
    """What the setting `lr` stands for: the rate of the first group that has one, before any schedule."""
    rates = (group.get("initial_lr", group.get("lr")) for group in optimizer.param_groups)
    return next((float(rate) for rate in rates if rate), 0.0)


class TorchOptimizer(OwnOptimizer):
    """The scheduler drives an optimizer that is never stepped, whose settings go to the shares."""

    def __init__(
        self, work: Work, parameters: dict[str, torch.nn.Parameter], recipe: Recipe, slots: int, seed: int
    ):
        self.slots = slots
        self._work = work
        self._parameters = parameters
        self._recipe = recipe
        self._seed = seed
        self._hooks = {name: take_hooks(parameters[name]) for name in recipe.hooks_need_sum}
        self._optimizer, self._scheduler = make_optimizer(work)
        self.needs_whole_model = not is_elementwise(self._optimizer, recipe)

        self._base = base_rate(self._optimizer)
        self._first_groups = [_numbers_in(group) for group in self._optimizer.param_groups]
        self._scheduled = {"lr"}  # the keys that have ever changed
        self._step = 0  # that the scheduler has come to
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")

        self._shares: list[PiecesShare | WholeShare] = []
        self._restored: list[Any] = []

    def schedule(self, step: int, rate: float) -> tuple[float, Groups]:
        """A resumed run steps a new scheduler as far, so a scheduler has no state to save."""
        while self._scheduler and self._step < step:
            self._scheduler.step()
            self._step += 1
            for group, first in zip(self._optimizer.param_groups, self._first_groups, strict=True):
                self._scheduled |= {
                    key for key, value in _numbers_in(group).items() if value != first.get(key)
                }
        groups = []
        for group in self._optimizer.param_groups:
            settings = {key: value for key, value in _numbers_in(group).items() if key in self._scheduled}
            if "lr" in settings and rate != self._base:
                settings["lr"] = rate * (settings["lr"] / self._base if self._base else 1)
            groups.append(settings)
        return groups[0].get("lr", rate), groups

    def restore(self, saved: list[Any]) -> None:
        self._restored = [each["state"] for each in saved if each["kind"] == self._kind()]

    def hold(self, weights: Array, start: int) -> OptimizerShare:
        share: PiecesShare | WholeShare
        if self.needs_whole_model:
            optimizer, _ = make_optimizer(self._work)
            sparse = self._recipe.sparse
            share = WholeShare(
                optimizer, self._parameters, as_tensor(weights), self._hooks, sparse, self._seed
            )
            for [state] in self._restored:
                share.restore(state)
        else:
            share = PiecesShare(self._optimizer, self._parameters, as_tensor(weights), start)
            restored = [piece for shares in self._restored for pieces in shares for piece in pieces]
            share.restore(restored or pieces_of_state(self._optimizer, self._parameters))
        self._shares.append(share)
        share.when_started = self._forget_start
        return share

    def saved(self) -> Any:
        return {"kind": self._kind(), "state": [share.saved() for share in self._shares]}

    def _forget_start(self) -> None:
        """By the first update, every share has taken its part of the state to start from."""
        self._restored = []
        self._optimizer.state.clear()

    def _kind(self) -> str:
        """A state is of use only to an optimizer of the same kind."""
        sizes = [len(group["params"]) for group in self._optimizer.param_groups]
        name = type(self._optimizer).__name__
        if self.needs_whole_model:
            return f"{name} with groups of {sizes}"
        first = self._optimizer.param_groups[0]
        return " ".join(
            [name, *(option for option in ("amsgrad", "centered", "momentum") if first.get(option))]
        )


def _numbers_in(group: dict[str, Any]) -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for key, value in group.items():
        if key == "lr" and isinstance(value, torch.Tensor):
            numbers[key] = float(value)
        elif isinstance(value, Real):
            numbers[key] = value
        elif isinstance(value, tuple | list) and value and all(isinstance(each, Real) for each in value):
            numbers[key] = tuple(value)
    return numbers
