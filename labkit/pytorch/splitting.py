"""Whether the gradients of a batch's parts add up to that of the whole, and with which weights.

All of data parallelism rests on that. It holds for a mean over samples or tokens. It fails where samples
act on each other, as in a contrastive loss.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from labkit.errors import ConfigError
from labkit.pytorch.batch_norm import norms_in
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.objective import Objective, Outcome, modes_kept
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.tensors import as_real
from labkit.pytorch.terms import OF_LABELS, counts_of
from labkit.pytorch.work import Work


class Pass(NamedTuple):
    loss: float
    counts: dict[str, float]
    gradient: torch.Tensor


class Splitting(NamedTuple):
    recipe: Recipe
    is_checked: bool = True


def how_it_splits(work: Work, recipe: Recipe, batch: FirstBatch) -> Splitting:
    """Batch norm is left out of it, and dropout too if there is any."""
    objective = Objective(work, recipe)

    def run(content: Any, samples: int) -> Pass:
        return _pass(work, lambda: objective(content), content, samples)

    def run_parts() -> list[Pass]:
        return [run(*each) for each in zip(batch.parts(), batch.part_sizes, strict=True)]

    def loss_of_whole() -> float:
        return objective(batch.whole()).loss.item()

    with _norms_frozen(work.module):
        content = batch.whole()
        outcome = objective(content)
        counts = _counts(outcome, content, batch.size)
        loss = outcome.loss.item()
        del outcome
        if "given" in counts:
            return Splitting(_counted_by(recipe, _checked_count(counts), counts, batch.size))
        try:
            if work.module.training and loss_of_whole() != loss:
                work.module.eval()
                loss = loss_of_whole()
            whole = run(batch.whole(), batch.size)
            parts = run_parts()
        except Exception:  # it takes only batches of one size, or only in training mode
            return Splitting(_counted_by(recipe, [*counts][:1], counts, batch.size), is_checked=False)
        is_steady = not batch.is_random and whole.loss == loss
        if not (is_steady and whole.gradient.isfinite().all() and whole.gradient.any()):
            return Splitting(_likeliest(recipe, whole, parts, batch.size), is_checked=False)

        joined = cache(lambda: _with_outputs_joined(work, objective, batch))
        for rounding in _roundings(work.module):
            if ways := [way for way in whole.counts if _adds_up(whole, parts, _shares(parts, way), rounding)]:
                return Splitting(_counted_by(recipe, ways, whole.counts, batch.size))
            if _adds_up(whole, parts, [1, 1], rounding):
                return Splitting(replace(recipe, loss_is="sum"))
            if (of_joined := joined()) and _adds_up(whole, [of_joined], [1], rounding):
                return Splitting(replace(recipe, loss_is="of whole batch"))
        return Splitting(replace(recipe, loss_is="of one pass"))


def _roundings(module: torch.nn.Module) -> tuple[float, ...]:
    """An explanation that fits closely is preferred. A deep module may round so much that none does."""
    has_halves = any(parameter.dtype.itemsize < 4 for parameter in module.parameters())
    return (0.01, 0.1) if has_halves else (3e-6, 5e-5, 1e-3)


def _pass(work: Work, outcome_of: Callable[[], Outcome], batch: Any, samples: int) -> Pass:
    trained = [parameter for parameter in work.parameters().values() if parameter.requires_grad]
    outcome = outcome_of()
    counts = _counts(outcome, batch, samples)
    if outcome.loss.requires_grad:
        outcome.loss.backward()
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in trained]
    for parameter in trained:
        parameter.grad = None
    flat = torch.cat([as_real(each.detach().resolve_conj()).flatten().float() for each in gradients])
    return Pass(outcome.loss.item(), counts, flat)


def _counts(outcome: Outcome, batch: Any, samples: int) -> dict[str, float]:
    counts = counts_of(outcome, batch, samples)
    return {way: float(count) for way, count in counts.items() if torch.as_tensor(count).numel() == 1}


def _shares(parts: list[Pass], way: str) -> list[float]:
    counts = [part.counts.get(way, 0) for part in parts]
    return [count / (sum(counts) or 1) for count in counts]


def _adds_up(whole: Pass, parts: list[Pass], weights: list[float], rounding: float) -> bool:
    """`rounding` is the error allowed, as a share of the gradients' norms."""
    weighed = [weight * part.gradient for weight, part in zip(weights, parts, strict=True) if weight]
    error = (sum(weighed) - whole.gradient).norm()
    return bool(error <= rounding * sum(gradient.norm() for gradient in weighed))


def _counted_by(recipe: Recipe, ways: list[str], counts: dict[str, float], samples: int) -> Recipe:
    """The labels stand in for a divisor only if they give the very same number."""
    divisor = counts[ways[0]]
    ways = [way for way in ways if way not in OF_LABELS or counts[way] == divisor]
    if ways == ["samples"]:
        return recipe
    return replace(recipe, counted_by={way: counts[way] / samples or 1.0 for way in ways})


def _checked_count(counts: dict[str, float]) -> list[str]:
    count = counts["given"]
    if not 0 <= count < math.inf:
        raise ConfigError(f"forward: it should return the loss, or (loss, count), and {count:g} is no count.")
    return ["given"]


def _likeliest(recipe: Recipe, whole: Pass, parts: list[Pass], samples: int) -> Recipe:
    """For a loss that is random even outside training, so that only its rough size tells anything."""
    total = sum(part.loss for part in parts)
    if abs(total - whole.loss) < abs(total / len(parts) - whole.loss) / 2:
        return replace(recipe, loss_is="sum")
    grows = [
        way for way, count in whole.counts.items() if any(part.counts.get(way) != count for part in parts)
    ]
    way = next((way for way in grows if way not in OF_LABELS), "samples")
    same = [each for each in OF_LABELS if way != "samples" and each in whole.counts]
    return _counted_by(recipe, [way, *same], whole.counts, samples)


def _with_outputs_joined(work: Work, objective: Objective, batch: FirstBatch) -> Pass | None:
    """The module on each part, and the loss on all of their outputs."""
    if work.forward:
        return None

    def outcome() -> Outcome:
        of_parts = [objective.outputs(part) for part in batch.parts()]
        return Outcome(objective.loss(*tree_map(lambda *leaves: torch.cat(leaves), *of_parts)))

    try:
        return _pass(work, outcome, None, batch.size)
    except Exception:  # they are not tensors with a row for each sample
        return None


@contextmanager
def _norms_frozen(module: torch.nn.Module) -> Iterator[None]:
    untracked = [norm for norm in norms_in(module) if norm.running_mean is None]
    for norm in untracked:
        dtype = torch.get_default_dtype() if norm.weight is None else norm.weight.dtype
        norm.running_mean = torch.zeros(norm.num_features, dtype=dtype)
        norm.running_var = torch.ones(norm.num_features, dtype=dtype)
    try:
        with modes_kept(module):
            for norm in norms_in(module):
                norm.eval()
            yield
    finally:
        for norm in untracked:
            norm.running_mean = norm.running_var = None
