"""Keeping numbers finite: loss scaling for float16, and a clear end to a run that has diverged."""

import math
from typing import NoReturn

from labkit.device import Array, square_norm
from labkit.nn.model import Model

_FIRST, _LARGEST = 2.0**14, 2.0**24
_PATIENCE = 500  # steps with no overflow before the scale doubles


class LossScale:
    """Small float16 gradients round to zero, so the loss is multiplied up and the update divided down.

    If a sum overflows, its update is skipped and the scale is halved.
    Micikevicius et al., "Mixed Precision Training" (2018).
    """

    def __init__(self, dtype: str):
        self.active = dtype == "float16"
        self.value = _FIRST if self.active else 1.0
        self.calm = 0  # steps since the last change

    @property
    def can_shrink(self) -> bool:
        return self.value > 1

    def note(self, overflowed: bool) -> None:
        self.calm += 1
        if self.active and (overflowed or self.calm == _PATIENCE):
            self.value, self.calm = self.value / 2 if overflowed else min(self.value * 2, _LARGEST), 0


def is_finite(x: Array) -> bool:
    return math.isfinite(square_norm(x))


def diverged(model: Model, step: int, otherwise: str, grads_from: int | None = None) -> NoReturn:
    """Name the first weight that is not finite, else the last such gradient from a layer on."""
    suspects = list(model.named(model.weights).items())
    if grads_from is not None:
        grads = list(model.named(model.grads).items())
        count = sum(len(layer.tensors) for layer in model.layers[grads_from:])
        suspects += [(f"the gradient of {name}", grad) for name, grad in reversed(grads[-count:])]
    culprit = next((name for name, x in suspects if not is_finite(x.reshape(-1))), otherwise)
    raise FloatingPointError(f"at step {step}, {culprit} is NaN or infinite; try a lower lr, or clip_norm")
