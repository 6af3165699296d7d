"""How a summed gradient is to be applied. It travels with every push, so servers need no settings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from labkit.device import Array, Cost, square_norm
from labkit.optimizer import OPTIMIZERS, Optimizer, State


@dataclass(frozen=True)
class Update:
    optimizer: Optimizer | None = None  # with none, the sum replaces the value
    step: int = -1
    clip_norm: float | None = None
    may_overflow: bool = False  # the loss was scaled, so skip the update if the sum is not finite

    def to_meta(self) -> list[Any]:
        rule = self.optimizer and [self.optimizer.name, vars(self.optimizer)]
        return [rule, self.step, self.clip_norm, self.may_overflow]

    @classmethod
    def from_meta(cls, meta: list[Any]) -> "Update":
        rule, *rest = meta
        return cls(rule and OPTIMIZERS[rule[0]](**rule[1]), *rest)

    @property
    def needs_norm(self) -> bool:
        """Whether all of the gradient must be seen before any of it is applied."""
        return bool(self.clip_norm or self.may_overflow)

    def keeps_master(self, value: Array) -> bool:
        """Whether `value` is only a half-precision copy of float32 weights, which are what is updated."""
        return self.optimizer is not None and self.optimizer.multi_precision and value.dtype == "float16"

    def cost(self, weights: Array) -> Cost:
        return self.optimizer.cost(weights) if self.optimizer else Cost(kernels=1, bytes=2 * weights.nbytes)

    def apply(
        self,
        weights: Array,
        grads: Array,
        state: State,
        over_shards: Callable[[float], float] = float,
        pulled: Array | None = None,
    ) -> bool:
        """Update `weights`; False if that was skipped. `over_shards` sums a number over the key's shards."""
        optimizer = self.optimizer
        if optimizer is None:
            if grads is not weights:
                weights[...] = grads
            return True
        if self.needs_norm:
            squares = over_shards(square_norm(grads))
            if self.may_overflow and not math.isfinite(squares):
                return False
            optimizer = self._clipped(optimizer, squares)
        optimizer.update(weights, grads, state, pulled)
        return True

    def clipped_to(self, grads: Array) -> "Update":
        """For a push that is applied on its own: its worker has all of it, so works out the scale."""
        assert self.optimizer
        return replace(self, optimizer=self._clipped(self.optimizer, square_norm(grads)), clip_norm=None)

    def _clipped(self, optimizer: Optimizer, squares: float) -> Optimizer:
        norm = math.sqrt(squares) * optimizer.rescale_grad
        if self.clip_norm and norm > self.clip_norm:
            return replace(optimizer, rescale_grad=optimizer.rescale_grad * self.clip_norm / norm)
        return optimizer


def master_of(value: Array, state: State) -> Array:
    if "master" not in state:
        state["master"] = value.astype("float32")
    return state["master"]


def state_bytes(state: State) -> int:
    return sum(getattr(item, "nbytes", 0) for item in state.values())
