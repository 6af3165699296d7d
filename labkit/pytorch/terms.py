"""How many terms a batch's mean loss has, so that the means of several batches can be weighed.

Autograd has to keep each divisor for the backward pass. So the true one can be read from the loss's graph,
whatever function made it: with class weights, ignored labels and shifted tokens all allowed for.
"""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from labkit.pytorch.objective import Outcome, target_key

IGNORED = -100  # the label that PyTorch's losses pass over by default
_IN_GRAPH = ("cross-entropy", "division", "other loss", "mean")  # where a divisor may be, the likeliest first
OF_LABELS = ("labels", "shifted labels")

_MEAN = 1  # PyTorch's number for reduction="mean"
_ARITHMETIC = ("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "ToCopy", "Clone", "Alias", "Squeeze", "View")


def is_in_graph(way: str) -> bool:
    return way.startswith(_IN_GRAPH)


def terms_in(
    outcome: Outcome, batch: Any, samples: int, counted_by: dict[str, float], is_split: bool
) -> float:
    """In units of which a usual sample has one. `counted_by` is as in `Recipe`.

    If the batch `is_split`, one count must serve all the means in the loss, as it did in the first batch.
    """
    may_need_labels = any(way in OF_LABELS for way in counted_by)
    counts = counts_of(outcome, batch if may_need_labels else None, samples)
    way = next((way for way in counted_by if way in counts), None)
    if way is None and outcome.loss.item() == 0:  # as code often gives for a batch with nothing to count
        return 0.0
    if way is None or not 0 <= (count := counts[way]) < math.inf:
        raise ValueError(
            "the terms of this batch's loss cannot be counted; have forward= return (loss, count)"
        )
    terms = count / counted_by[way]
    others = [
        counts[each] / usual for each, usual in counted_by.items() if is_in_graph(each) and each in counts
    ]
    if is_split and not all(math.isclose(terms, other, rel_tol=1e-3) for other in others):
        raise ValueError(
            "the loss adds up means over different things, which the first batch did not show, so no one "
            "weight makes it exact. To choose one, as DDP does, have forward= return (loss, count)"
        )
    return terms


def counts_of(outcome: Outcome, batch: Any, samples: int) -> dict[str, float]:
    """Each number that could be the count, by the name of the way to find it, the likeliest first."""
    if outcome.count is not None:
        return {"given": float(outcome.count)}
    found = list(_reductions(outcome.loss))
    counts: dict[str, float] = {}
    for kind in _IN_GRAPH:
        divisors = [float(divisor) for its_kind, divisor in found if its_kind == kind]
        if kind == "division" and divisors and outcome.loss.item() == 0:  # code keeps it from being 0
            divisors = [divisor if divisor > 1 else 0.0 for divisor in divisors]
        counts |= {f"{kind} {number}": divisor for number, divisor in enumerate(divisors)}
    return counts | _counts_of_labels(batch) | {"samples": samples}


def ends_of(loss: torch.Tensor) -> list[str]:
    """What the loss adds up: each kind of mean, or "other"."""
    return [kind for kind, _ in _reductions(loss)]


def has_gradient_without_terms(loss: torch.Tensor) -> bool:
    """A mean of nothing is NaN. PyTorch's cross-entropy has a gradient of zero even so, and others do not."""
    return bool(loss.isfinite()) or ends_of(loss) == ["cross-entropy"]


def _counts_of_labels(batch: Any) -> dict[str, float]:
    """For a loss that is made inside a compiled module, whose graph cannot be read."""
    labels = None
    if isinstance(batch, Mapping):
        labels = batch.get(target_key(batch))
    elif isinstance(batch, tuple | list):
        labels = batch[-1]
    if not isinstance(labels, torch.Tensor) or labels.dtype != torch.int64 or not labels.ndim:
        return {}
    is_label = labels >= 0
    return {"labels": float(is_label.sum()), "shifted labels": float(is_label[..., 1:].sum())}


def _reductions(loss: torch.Tensor) -> Iterator[tuple[str, Any]]:
    """Walk back from the loss through its last few sums and products, as far as each reduction."""
    nodes: deque[Any] = deque([loss.grad_fn])
    seen = set()
    while nodes:
        node = nodes.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        name = type(node).__name__.partition("Backward")[0]
        inputs = [each for each, _ in node.next_functions]
        is_mean = getattr(node, "_saved_reduction", None) == _MEAN
        if is_mean and hasattr(node, "_saved_total_weight"):
            yield "cross-entropy", node._saved_total_weight
        elif is_mean and hasattr(node, "_saved_self"):
            yield "other loss", node._saved_self.numel()
        elif name == "Mean":
            yield "mean", node._saved_self_sym_numel
        elif (
            name == "Div" and _is_a_sum(inputs[0]) and not any(inputs[1:]) and node._saved_other.numel() == 1
        ):
            yield "division", node._saved_other
        elif name in _ARITHMETIC:
            nodes.extend(inputs)
        else:
            yield "other", None


def _is_a_sum(node: Any) -> bool:
    name = type(node).__name__.partition("Backward")[0]
    if name in _ARITHMETIC:
        return any(_is_a_sum(each) for each, _ in node.next_functions)
    return name == "Sum" or getattr(node, "_saved_reduction", _MEAN) != _MEAN
