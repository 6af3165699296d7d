"""Loss scaling, which keeps float16 gradients within their range."""

from labkit.nn.model import Model
from labkit.training.divergence import diverged

_FIRST = 2.0**14
_LARGEST = 2.0**24
_PATIENCE = 500  # steps with no overflow before the scale doubles


class LossScale:
    """Small float16 gradients round to zero, so the loss is multiplied up and the update divided down.

    If a sum overflows, its update is skipped and the scale is halved.
    Micikevicius et al., "Mixed Precision Training" (2018).
    """

    def __init__(self, dtype: str):
        self.active = dtype == "float16"
        self.value = _FIRST if self.active else 1.0
        self.steps_unchanged = 0

    @property
    def can_shrink(self) -> bool:
        return self.value > 1

    def adjust(self, overflowed: bool, model: Model, step: int) -> None:
        """After each step. An overflow that no lower scale could cure ends the run."""
        if overflowed and not self.can_shrink:
            diverged(model, step, "the sum of the workers' gradients")
        self.steps_unchanged += 1
        if overflowed:
            self._become(self.value / 2)
        elif self.active and self.steps_unchanged == _PATIENCE:
            self._become(min(self.value * 2, _LARGEST))

    def _become(self, value: float) -> None:
        self.value = value
        self.steps_unchanged = 0
