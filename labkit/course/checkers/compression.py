"""Error feedback, and the most that compression can gain: lesson 7."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from labkit.course.trial import Answer, Trial, expect_result, is_close, shown

_STEPS = 6


def feedback(rng: Generator, answer: Answer) -> None:
    grain = round(rng.uniform(0.3, 0.9), 2)
    compressors: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        f"rounds to multiples of {grain}": lambda x: np.round(x / grain) * grain,
        "keeps only the largest value": lambda x: np.where(abs(x) == abs(x).max(), x, 0),
        "keeps only the signs, at the mean size": lambda x: np.sign(x) * abs(x).mean(),
    }
    for what_it_does, compress in compressors.items():
        residual = np.zeros(4)
        for _ in range(_STEPS):
            gradient = rng.normal(size=4)
            trial = Trial(
                f"gradient={shown(gradient)}, residual={shown(residual)}, and a compress that {what_it_does}"
            )
            residual = _one_step(trial, answer, gradient, residual, compress)


def _one_step(
    trial: Trial, answer: Answer, gradient: np.ndarray, residual: np.ndarray, compress: Answer
) -> np.ndarray:
    """Return the next residual."""
    got = trial.call(answer, gradient.copy(), residual.copy(), compress)
    if not (isinstance(got, tuple | list) and len(got) == 2):
        trial.fail("a pair of arrays", shown(got), "Return what is sent, and then the new residual.")
    sent, kept = got
    owed = gradient + residual
    if not is_close(sent, compress(owed)):
        hint = "Send what compress makes of all that is owed: this gradient, and what was left out before."
        trial.fail(f"it to send {shown(compress(owed))}", shown(sent), hint)
    if not is_close(kept, owed - sent):
        hint = "Nothing may be lost: what is sent and the new residual must add up to all that was owed."
        trial.fail(f"the new residual {shown(owed - sent)}", shown(kept), hint)
    return owed - sent


def speedup(rng: Generator, answer: Answer) -> None:
    for ratio in round(rng.uniform(1.5, 4), 1), int(rng.integers(5, 64)), 1, int(rng.integers(1000, 9999)):
        pushes, pulls = 1 / ratio, 1
        hint = "Take a step of 2 s. The second of pulls stays as it was, and only that of pushes shrinks."
        expect_result(answer, 2 / (pushes + pulls), hint, ratio=ratio)
