"""Passes over the first batch and its parts, with all that is random or per worker held still."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from labkit.pytorch.batch_norm import norms_in
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.modes import modes_kept
from labkit.pytorch.objective import Objective, Outcome
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.shared_means import SharedMeans
from labkit.pytorch.tensors import as_real
from labkit.pytorch.terms import counts_of, ends_of
from labkit.pytorch.work import Work

_NUDGE = 0.02  # for weights that start at zero, and would hide the gradients of all before them


class Pass(NamedTuple):
    loss: float
    counts: dict[str, float]  # as from `counts_of`
    ends: list[str]  # as from `ends_of`
    gradient: torch.Tensor


class Joined(NamedTuple):
    result: Pass
    values_a_sample: int  # of the outputs and targets


class Probe:
    """Use it within `steadied`."""

    def __init__(self, work: Work, recipe: Recipe, batch: FirstBatch):
        self._work = work
        self._batch = batch
        self._objective = Objective(work, recipe)

    def loss(self) -> float:
        return self._objective(self._batch.whole()).loss.item()

    def whole(self) -> Pass:
        return self._on(self._batch.whole(), self._batch.size)

    def last_bit(self) -> float:
        """Of the coarsest type of weight, as a share of that weight."""
        types = {each.dtype for each in self._work.module.parameters() if each.is_floating_point()}
        return max((torch.finfo(dtype).eps for dtype in types), default=0.0)

    def with_other_rounding(self) -> Pass:
        """The whole batch again, with each weight moved by about its last bit."""
        weights = [each.data for each in self._work.module.parameters() if each.is_floating_point()]
        kept = [each.clone() for each in weights]
        for each in weights:
            each.mul_(1 + torch.finfo(each.dtype).eps * torch.randn(each.shape))
        result = self.whole()
        for each, values in zip(weights, kept, strict=True):
            each.copy_(values)
        return result

    def parts(self) -> list[Pass]:
        return [self._on(*each) for each in zip(self._batch.parts(), self._batch.part_sizes, strict=True)]

    def parts_with_shared_means(self) -> list[Pass]:
        """Each cross-entropy is divided by what it would be divided by in the whole batch."""
        divisors: list[torch.Tensor] = []

        def note(divisor: torch.Tensor) -> torch.Tensor:
            divisors.append(divisor / self._batch.size)
            return divisor

        with SharedMeans(note):
            self.loss()
        passes = []
        for part, samples in zip(self._batch.parts(), self._batch.part_sizes, strict=True):
            shares = iter([divisor * samples for divisor in divisors])
            with SharedMeans(lambda _, shares=shares: next(shares)):  # type: ignore[misc]
                passes.append(self._on(part, samples))
        return passes

    def joined(self) -> Joined | None:
        """The module on each part and the loss on all their outputs."""
        if self._work.forward:
            return None
        try:
            of_parts = [self._objective.outputs(part) for part in self._batch.parts()]
            outputs_and_targets = tree_map(lambda *leaves: torch.cat(leaves), *of_parts)
            outcome = Outcome(self._objective.loss(*outputs_and_targets))
        except Exception:  # they are not tensors with a row for each sample
            return None
        values = sum(leaf.numel() for leaf in tree_leaves(outputs_and_targets))
        return Joined(self._backward(outcome, None, self._batch.size), values // self._batch.size)

    def _on(self, batch: Any, samples: int) -> Pass:
        return self._backward(self._objective(batch), batch, samples)

    def _backward(self, outcome: Outcome, batch: Any, samples: int) -> Pass:
        counts, ends = counts_of(outcome, batch, samples), ends_of(outcome.loss)
        if outcome.loss.requires_grad:
            outcome.loss.backward()
        gradients = []
        for parameter in self._work.parameters().values():
            if parameter.requires_grad:
                gradient = (
                    torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                )
                gradients.append(as_real(gradient.detach().resolve_conj()).flatten().float())
                parameter.grad = None
        return Pass(outcome.loss.item(), counts, ends, torch.cat(gradients))


@contextmanager
def steadied(module: torch.nn.Module) -> Iterator[None]:
    """Batch norm is frozen and dropout is off, but the rest stays in training mode. It spoils the weights."""
    for parameter in module.parameters():
        if parameter.requires_grad and not parameter.any():
            parameter.data.normal_(std=_NUDGE)
    untracked = [norm for norm in norms_in(module) if norm.running_mean is None]
    for norm in untracked:
        dtype = torch.get_default_dtype() if norm.weight is None else norm.weight.dtype
        norm.running_mean = torch.zeros(norm.num_features, dtype=dtype)
        norm.running_var = torch.ones(norm.num_features, dtype=dtype)
    with_dropout_inside = [part for part in module.modules() if isinstance(part, torch.nn.RNNBase)]
    try:
        with modes_kept(module), _NoDropout():
            for part in [*norms_in(module), *with_dropout_inside]:
                part.eval()
            yield
    finally:
        for norm in untracked:
            norm.running_mean = norm.running_var = None


class _NoDropout(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "training" in kwargs and (
            "dropout" in function.__name__ or function is functional.multi_head_attention_forward
        ):
            kwargs["training"] = False
        if "dropout_p" in kwargs:
            kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)
