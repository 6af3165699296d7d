"""Guesses at how the passes over a batch's parts make the whole batch's gradient, and which of them fit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from labkit.pytorch.probe import Pass, Probe
from labkit.pytorch.recipe import LossKind


class Guess(NamedTuple):
    loss_is: LossKind
    passes: list[Pass]
    weights: list[float]
    way: str = ""  # of counting, if that is what gave the weights


class Error(NamedTuple):
    """Each as a share of the thing's size."""

    gradient: float
    loss: float = math.inf

    def is_within(self, most: "Error") -> bool:
        return self.gradient <= most.gradient and self.loss <= most.loss


SMALL = Error(1e-3)  # but more than rounding explains
_IN_FLOAT32 = (Error(3e-6, loss=2e-5), Error(5e-5, loss=2e-5))
_AT_A_KINK = Error(0.02, loss=5e-6)  # rounding can tip a ReLU over, which changes only the gradient
_MOST_ROUNDING = 0.9  # of a gradient
_LEAST_ROUNDING = 2e-6  # of a loss


def by_counts(whole: Pass, parts: list[Pass]) -> Iterator[Guess]:
    for way in whole.counts:
        counts = [part.counts.get(way, 0) for part in parts]
        total = sum(counts) or 1
        yield Guess("mean", parts, [count / total for count in counts], way)


def closest(probe: Probe, whole: Pass, guesses: list[Guess]) -> tuple[list[Guess], Error]:
    """Those that are within the tightest tolerance that any is within, and that tolerance."""
    errors = [error_of(guess, whole) for guess in guesses]
    for most in _tolerances(probe, whole):
        if fitting := [guess for guess, error in zip(guesses, errors, strict=True) if error.is_within(most)]:
            return fitting, most
    return [], SMALL


def error_of(guess: Guess, whole: Pass) -> Error:
    counted = [(weight, each) for weight, each in zip(guess.weights, guess.passes, strict=True) if weight]
    gradients = [weight * each.gradient for weight, each in counted]
    size = sum(gradient.norm() for gradient in gradients)
    of_gradient = (sum(gradients) - whole.gradient).norm() / size
    loss = sum(weight * each.loss for weight, each in counted)
    return Error(float(of_gradient), abs(loss - whole.loss) / (abs(whole.loss) or 1))


def _tolerances(probe: Probe, whole: Pass) -> Iterator[Error]:
    yield from _IN_FLOAT32
    # Half precision rounds far more, and some trained models magnify it a thousandfold. So measure it.
    rounding = error_of(Guess("mean", [probe.with_other_rounding()], [1]), whole)
    of_loss = max(rounding.loss, probe.last_bit(), _LEAST_ROUNDING)
    for times in 1, 3, 10:
        yield Error(min(times * rounding.gradient, _MOST_ROUNDING), times * of_loss)
    yield from (_AT_A_KINK, SMALL)
