"""Update rules, with MXNet's formulas and argument names.

>>> import numpy as np
>>> weights, state = np.array([1.0, 2.0]), {}
>>> create("sgd", learning_rate=0.5).update(weights, np.array([1.0, 1.0]), state)
>>> weights
array([0.5, 1.5])
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, ClassVar

from labkit.device import Array, Cost, blocks, namespace
from labkit.errors import ConfigError, check_choice, did_you_mean

__all__ = ["MultiFactorScheduler", "create"]

State = dict[str, Any]  # arrays shaped like the weights, and "t", the number of updates so far


@dataclass(frozen=True)
class MultiFactorScheduler:
    """Multiply the rate by `factor` once each of `steps` updates have been made."""

    steps: Sequence[int]
    factor: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.steps, Sequence) or any(step < 1 for step in self.steps) or self.factor <= 0:
            raise ConfigError("MultiFactorScheduler takes a list of steps from 1 up, and a factor above 0.")

    def __call__(self, update: int) -> float:
        """The multiplier for an update, counted from 1."""
        return self.factor ** sum(update > step for step in self.steps)


@dataclass(kw_only=True)
class Optimizer:
    """What all rules share. Below, g is the gradient after rescaling and clipping, and d = g + wd·w."""

    name: ClassVar[str]
    slots: ClassVar[tuple[str, ...]] = ("momentum",)  # its state, which starts at zero

    learning_rate: float = 0.01
    wd: float = 0.0
    rescale_grad: float = 1.0
    clip_gradient: float | None = None
    multi_precision: bool = False
    lr_scheduler: MultiFactorScheduler | None = None

    def set_learning_rate(self, learning_rate: float) -> None:
        """Use this rate from the next push on, on the servers too."""
        self.learning_rate = _number("learning_rate", learning_rate)

    def update(self, weights: Array, grads: Array, state: State, pulled: Array | None = None) -> None:
        """Update flat `weights` in place. `pulled` is the older weights that gave the gradient."""
        xp = namespace(weights)
        for slot in self.slots:
            if slot not in state:
                state[slot] = xp.zeros_like(weights)
        state["t"] = state.get("t", 0) + 1
        for part in blocks(weights):
            w, g = weights[part], grads[part]  # g may be another process's memory, so it is never changed
            if self.rescale_grad != 1:
                g = g * self.rescale_grad
            if self.clip_gradient is not None:
                g = xp.clip(g, -self.clip_gradient, self.clip_gradient)
            if pulled is not None:
                g = self._compensated(g, w, pulled[part])
            self._rule(w, g, state["t"], *(state[slot][part] for slot in self.slots))

    @classmethod
    def passes(cls) -> int:
        """Over memory, in an update: it reads the gradient, and rewrites the weights and each slot."""
        return 3 + 2 * len(cls.slots)

    def cost(self, weights: Array) -> Cost:
        return Cost(kernels=1, bytes=self.passes() * weights.nbytes)

    def _decayed(self, g: Array, w: Array) -> Array:
        return g + self.wd * w if self.wd else g

    def _compensated(self, g: Array, w: Array, pulled: Array) -> Array:
        """Most rules take a stale gradient as it is."""
        return g

    def _rule(self, w: Array, g: Array, t: int, *slots: Array) -> None:
        raise NotImplementedError


@dataclass(kw_only=True)
class SGD(Optimizer):
    """Gradient descent with momentum: m ← μ·m - lr·d, then w ← w + m.

    The rate sits inside the momentum, so this parts from PyTorch's once the rate changes.
    """

    name = "sgd"
    momentum: float = 0.0

    def _rule(self, w: Array, g: Array, t: int, *slots: Array) -> None:
        (m,), d = slots, self._decayed(g, w)
        m *= self.momentum
        m -= self.learning_rate * d
        w += m


@dataclass(kw_only=True)
class NAG(SGD):
    """Nesterov's momentum looks a step ahead: m ← μ·m - lr·d, then w ← w + μ·m - lr·d."""

    name = "nag"

    def _rule(self, w: Array, g: Array, t: int, *slots: Array) -> None:
        (m,), step = slots, self.learning_rate * self._decayed(g, w)
        m *= self.momentum
        m -= step
        w += self.momentum * m - step


@dataclass(kw_only=True)
class DCASGD(SGD):
    """SGD that corrects a stale gradient for how far the weights have moved since they were pulled.

    g² stands in for the Hessian's diagonal: g ← g + λ·g²·(w - pulled).
    Zheng et al., "Asynchronous Stochastic Gradient Descent with Delay Compensation" (2017).
    """

    name = "dcasgd"
    lamda: float = 0.04  # MXNet's spelling

    def _compensated(self, g: Array, w: Array, pulled: Array) -> Array:
        return g + self.lamda * g * g * (w - pulled)


@dataclass(kw_only=True)
class Adam(Optimizer):
    """Steps scaled by running means m of d, and v of d²: w ← w - lr·√(1-β₂ᵗ)/(1-β₁ᵗ)·m/(√v + ε).

    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).
    """

    name = "adam"
    slots = ("mean", "variance")
    learning_rate: float = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def _rule(self, w: Array, g: Array, t: int, *slots: Array) -> None:
        (m, v), d = slots, self._decayed(g, w)
        m += (1 - self.beta1) * (d - m)
        v += (1 - self.beta2) * (d * d - v)
        rate = self.learning_rate * math.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)
        w -= rate * m / (namespace(v).sqrt(v) + self.epsilon)


@dataclass(kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay bypasses the running means: w ← (1 - lr·wd)·w, then Adam with d = g.

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).
    """

    name = "adamw"

    def _decayed(self, g: Array, w: Array) -> Array:
        w *= 1 - self.learning_rate * self.wd
        return g


OPTIMIZERS: dict[str, type[Optimizer]] = {rule.name: rule for rule in (SGD, NAG, Adam, AdamW, DCASGD)}


def create(name: str, **arguments: Any) -> Optimizer:
    """Make an optimizer by name, for `KVStore.set_optimizer`."""
    check_choice("optimizer", name, OPTIMIZERS)
    known = [field.name for field in fields(OPTIMIZERS[name])]
    for argument, value in arguments.items():
        if argument not in known:
            hint = " Did you mean 'learning_rate'?" if argument == "lr" else did_you_mean(argument, known)
            raise ConfigError(f"The optimizer {name!r} has no argument {argument!r}.{hint}")
        if argument == "lr_scheduler":
            if not (value is None or callable(value)):
                raise ConfigError("lr_scheduler should be a labkit.optimizer.MultiFactorScheduler.")
        elif argument != "multi_precision" and (argument, value) != ("clip_gradient", None):
            arguments[argument] = _number(argument, value)
    return OPTIMIZERS[name](**arguments)


def _number(argument: str, value: Any) -> float:
    limit = 1 if argument in ("momentum", "beta1", "beta2") else math.inf
    if not (isinstance(value, Real) and 0 <= float(value) < limit):
        raise ConfigError(f"{argument}={value!r} is not valid: it should be at least 0 and below {limit}.")
    return float(value)
