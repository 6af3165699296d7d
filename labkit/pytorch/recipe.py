"""What the first batch has shown about the user's work, for the ranks to go by."""

from dataclasses import dataclass, field
from typing import Literal

LossKind = Literal[
    "mean",
    "sum",
    "shared means",  # several, whose divisors the workers share
    "of whole batch",  # the workers swap their outputs, and each works it out
    "of one pass",  # it cannot be split
]


@dataclass(frozen=True)
class Recipe:
    # How a batch gets to a loss
    call: str = "last is target"  # one of `objective.CALLS`
    casts_batch: bool = False  # its floats to the module's type, and its whole numbers to int64
    reshapes_targets: bool = False  # to the shape of the outputs
    validates_with_grad: bool = False  # as a module that calls `autograd.grad` must
    precision: str = "float32"  # the setting `dtype`

    # How the losses of several passes make that of the whole batch
    loss_is: LossKind = "mean"
    # The right ways to count a mean's terms, if they are not samples, each with its usual count a sample.
    counted_by: dict[str, float] = field(default_factory=dict)
    accumulates: bool = False  # a worker makes several passes a step
    divides_sum: bool = False  # by the number of samples, as labkit's own learning rates expect

    # What the module does besides
    changes_weights: tuple[str, ...] = ()  # those that its forward pass writes to
    changes_buffers: tuple[str, ...] = ()
    holds_back: bool = False  # no gradient may leave until backward has ended
    hooks_need_sum: tuple[str, ...] = ()  # the parameters whose hooks must see the whole batch's gradient
    sparse: tuple[str, ...] = ()  # the parameters whose gradients are sparse
    generators: frozenset[str] = frozenset()  # the shared ones to seed for each pass
