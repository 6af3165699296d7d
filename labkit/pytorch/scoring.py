"""A module's accuracy, if its outputs are scores and its targets are class numbers."""

from typing import Any

import torch

from labkit.nn.score import Score, with_accuracy
from labkit.pytorch.objective import Outcome, classes_last, scores_in
from labkit.pytorch.tensors import as_array
from labkit.pytorch.terms import IGNORED


def class_scores(outcome: Outcome) -> tuple[torch.Tensor, torch.Tensor] | None:
    """A row of scores for each label, and the labels; or None, if the module is no classifier."""
    scores, labels = first_output(outcome.outputs), outcome.targets
    if not (isinstance(scores, torch.Tensor) and isinstance(labels, torch.Tensor)):
        return None
    if labels.is_floating_point() or labels.is_complex():
        return None
    if labels.ndim > 1 and hasattr(outcome.outputs, "loss"):  # it may have shifted them
        return None
    scores, labels = classes_last(scores.detach(), labels)
    fits = scores.ndim == 2 and scores.shape[1] > 1 and labels.shape == scores.shape[:1]
    return (scores, labels.long()) if fits else None


def first_output(outputs: Any) -> Any:
    """Of several, the first is taken for the scores."""
    outputs = scores_in(outputs)
    if isinstance(outputs, dict):
        outputs = list(outputs.values())
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def with_any_accuracy(score: Score, outcome: Outcome, loss: Any, top_k: int) -> Score:
    found = class_scores(outcome)
    if found is None:
        return score
    scores, labels = found
    counted = (labels >= 0) & (labels < scores.shape[1]) & (labels != getattr(loss, "ignore_index", IGNORED))
    return with_accuracy(score, as_array(scores[counted]), as_array(labels[counted]), top_k)
