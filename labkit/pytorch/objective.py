"""From a batch to its loss, by whichever of the usual conventions the module follows."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy

from labkit.pytorch.recipe import Recipe
from labkit.pytorch.tensors import map_tensors
from labkit.pytorch.work import Work

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


class Call(NamedTuple):
    """A batch, taken apart."""

    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    targets: Any


def target_key(batch: Mapping[str, Any]) -> str | None:
    return next((key for key in _TARGET_KEYS if key in batch), None)


def _by_target_key(batch: Mapping[str, Any]) -> Call:
    key = target_key(batch)
    inputs = {name: value for name, value in batch.items() if name != key}
    if len(inputs) == 1:
        return Call(tuple(inputs.values()), {}, batch.get(key or ""))
    return Call((), inputs, batch.get(key or ""))


def _with_inputs_unpacked(batch: Any) -> Call:
    inputs, targets = batch
    return Call((), inputs, targets) if isinstance(inputs, Mapping) else Call(tuple(inputs), {}, targets)


CALLS: dict[str, Callable[[Any], Call]] = {
    "last is target": lambda batch: Call(tuple(batch[:-1]), {}, batch[-1]),
    "first two": lambda batch: Call((batch[0],), {}, batch[1]),
    "inputs unpacked": _with_inputs_unpacked,
    "module gives loss": lambda batch: Call((), batch, batch.get("labels")),
    "by target key": _by_target_key,
}


def calls_for(batch: Any, work: Work) -> list[str]:
    """The conventions that this kind of batch might follow, the likeliest first."""
    if work.forward:
        return ["forward"]
    if isinstance(batch, Mapping):
        by_itself = ["module gives loss"] if work.loss is None else []
        return by_itself + (["by target key"] if target_key(batch) else [])
    if not isinstance(batch, tuple | list) or len(batch) < 2:
        return []
    if len(batch) > 2:
        return ["last is target", "first two"]
    is_nested = isinstance(batch[0], Mapping | tuple | list)
    return ["last is target", "inputs unpacked"] if is_nested else ["last is target"]


class Outcome(NamedTuple):
    loss: torch.Tensor
    count: Any = None  # of its terms, if `forward` gave that
    outputs: Any = None
    targets: Any = None


class Objective:
    def __init__(self, work: Work, recipe: Recipe):
        self._work = work
        self._recipe = recipe
        floats = (each for each in work.module.parameters() if each.is_floating_point())
        first = next(floats, torch.empty(0))
        self._dtype, self._device = first.dtype, first.device
        self._is_half = recipe.precision == "float16"

    def __call__(self, batch: Any) -> Outcome:
        with self.autocast():
            if self._work.forward:
                return _outcome_of(self._work.forward(self._work.module, self._cast(batch, self._is_half)))
            outputs, targets = self.outputs(batch)
            return Outcome(self.loss(outputs, targets), None, outputs, targets)

    def autocast(self) -> AbstractContextManager[Any]:
        if self._recipe.precision == "bfloat16":
            return torch.autocast(self._device.type, torch.bfloat16)
        return nullcontext()

    def outputs(self, batch: Any) -> tuple[Any, Any]:
        """What the module gives for this batch, and the batch's targets."""
        call = CALLS[self._recipe.call](batch)
        return self.outputs_of(call), self._cast(call.targets)

    def outputs_of(self, call: Call) -> Any:
        arguments, keywords = self._cast((call.arguments, dict(call.keywords)), self._is_half)
        outputs = self._work.module(*arguments, **keywords)
        if self._is_half:  # a loss would overflow too easily in float16
            return map_tensors(lambda x: x.float() if x.is_floating_point() else x, outputs)
        return outputs

    def loss(self, outputs: Any, targets: Any) -> torch.Tensor:
        if self._recipe.call == "module gives loss":
            return _outcome_of(outputs).loss
        if self._recipe.reshapes_targets:
            targets = targets.reshape(outputs.shape)
        if self._work.loss is None:
            return cross_entropy(*classes_last(scores_in(outputs), targets))
        return _as_number(self._work.loss(outputs, targets))

    def _cast(self, batch: Any, anyway: bool = False) -> Any:
        if not (anyway or self._recipe.casts_batch):
            return batch
        return map_tensors(self._cast_tensor, batch)

    def _cast_tensor(self, x: torch.Tensor) -> torch.Tensor:
        if x.is_floating_point():
            return x.to(self._dtype)
        return x if x.is_complex() or x.dtype in (torch.bool, torch.uint8) else x.long()


def scores_in(outputs: Any) -> Any:
    """Hugging Face's models give an object that has them."""
    return getattr(outputs, "logits", outputs)


def classes_last(scores: torch.Tensor, targets: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """With a row for each target. PyTorch has the classes on axis 1, and sequence models on the last."""
    if scores.ndim <= 2 or targets.is_floating_point():
        return scores, targets
    if scores.shape[:1] + scores.shape[2:] == targets.shape:
        scores = scores.movedim(1, -1)
    if scores.shape[:-1] != targets.shape:
        return scores, targets
    return scores.flatten(0, -2), targets.flatten()


def _outcome_of(result: Any) -> Outcome:
    """Of a function that gives a loss, a loss and a count, or an object that has the loss."""
    count = None
    if isinstance(result, tuple) and len(result) == 2 and torch.as_tensor(result[1]).numel() == 1:
        result, count = result
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    return Outcome(_as_number(loss), count)


def _as_number(loss: Any) -> torch.Tensor:
    if not isinstance(loss, torch.Tensor):
        raise TypeError(f"the loss should be a tensor, and is a {type(loss).__name__}")
    return loss.mean() if loss.ndim else loss
