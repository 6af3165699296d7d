"""How well a model does on samples that it was not trained on."""

from typing import NamedTuple

from labkit.device import Array, namespace


class Score(NamedTuple):
    """Sums, so that those of several batches and workers can be added."""

    loss: float = 0.0
    terms: float = 0.0  # in that sum
    labels: int = 0  # how many were class numbers
    first: int = 0  # how many of those the model put first
    in_top_k: int = 0


def with_accuracy(score: Score, outputs: Array, labels: Array, top_k: int) -> Score:
    """`outputs` has a row for each label, and a column for each class."""
    of_label = outputs[namespace(outputs).arange(len(labels)), labels]
    beaten = outputs < of_label[:, None]  # a tie or a NaN is not beaten, and so counts against the label
    place = (~beaten).sum(axis=1)
    is_number = of_label == of_label  # NaN is not equal to itself
    first = is_number & (place == 1)
    in_top_k = is_number & (place <= top_k)
    return score._replace(labels=len(labels), first=int(first.sum()), in_top_k=int(in_top_k.sum()))
