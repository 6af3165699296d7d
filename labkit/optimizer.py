"""Update rules, with MXNet's formulas and argument names.

>>> import numpy as np
>>> weights, state = np.array([1.0, 2.0]), {}
>>> create("sgd", learning_rate=0.5).update(weights, np.array([1.0, 1.0]), state)
>>> weights
array([0.5, 1.5])
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import Field, InstanceOf, Strict

from labkit.config.validated import Fraction, NonNegative, Positive, checked, checked_arguments
from labkit.cost import Cost
from labkit.device import Array, namespace
from labkit.errors import ConfigError, check_choice
from labkit.kernels.fused import for_each_value

__all__ = ["MultiFactorScheduler", "create"]

State = dict[str, Any]  # an array like the weights for each slot, and "t", the number of updates so far

_Steps = InstanceOf[Sequence[Any]]  # a list, a tuple or a range
_Step = Annotated[float, Field(ge=1)]  # not only whole ones, so that 0.8 * total will do


@dataclass(frozen=True)
class MultiFactorScheduler:
    """Multiply the learning rate by `factor` each time the number of updates passes one of `steps`.

    >>> schedule = MultiFactorScheduler(steps=[2, 3], factor=0.5)
    >>> [schedule(update) for update in (1, 2, 3, 4)]
    [1.0, 1.0, 0.5, 0.25]
    """

    steps: Sequence[int]
    factor: float = 0.1

    def __post_init__(self) -> None:
        checked("MultiFactorScheduler: steps", self.steps, _Steps)
        for number, step in enumerate(self.steps):
            checked(f"MultiFactorScheduler: steps[{number}]", step, _Step)
        checked("MultiFactorScheduler: factor", self.factor, Positive)

    def __call__(self, update: int) -> float:
        """What the rate is multiplied by at this update. The first update is number 1."""
        steps_passed = sum(update > step for step in self.steps)
        return self.factor**steps_passed


@dataclass(kw_only=True)
class Optimizer:
    """What all rules share. In their formulas, w is the weights, g is the gradient after rescaling and
    clipping, and d = g + wd·w is that gradient with weight decay.

    An optimizer holds only settings, and a new one is made for every step and sent with every push. So
    making one checks nothing; `create` checks a user's arguments against the annotations here.
    """

    name: ClassVar[str]
    slots: ClassVar[tuple[str, ...]] = ("momentum",)  # the arrays in its state, which start at zero

    learning_rate: NonNegative = 0.01
    wd: NonNegative = 0.0
    rescale_grad: NonNegative = 1.0
    clip_gradient: NonNegative | None = None
    multi_precision: Annotated[bool, Strict(False)] = False  # update float16 weights in a float32 copy
    lr_scheduler: Callable[[int], float] | None = None

    def set_learning_rate(self, learning_rate: float) -> None:
        """Use this rate from the next push on, on the servers too."""
        self.learning_rate = checked("learning_rate", learning_rate, NonNegative)

    def update(self, weights: Array, grads: Array, state: State, pulled: Array | None = None) -> None:
        """Update flat `weights` in place. For a stale gradient, `pulled` is the weights that gave it."""
        xp = namespace(weights)
        for slot in self.slots:
            if slot not in state:
                state[slot] = xp.zeros_like(weights)
        state["t"] = state.get("t", 0) + 1

        def rule(w: Array, g: Array, old_w: Array, *slots: Array) -> None:
            """`g` may be another process's memory, so it is never changed in place."""
            if self.rescale_grad != 1:
                g = g * self.rescale_grad
            if self.clip_gradient is not None:
                g = namespace(g).clip(g, -self.clip_gradient, self.clip_gradient)
            if pulled is not None:
                g = self._compensate_delay(g, w, old_w)
            self._step(w, g, dict(zip(self.slots, slots, strict=True)), state["t"])

        old_weights = weights if pulled is None else pulled
        for_each_value(rule, weights, grads, old_weights, *(state[slot] for slot in self.slots))

    @classmethod
    def passes(cls) -> int:
        """How many arrays of the weights' size an update moves to or from memory."""
        read = 2 + len(cls.slots)  # the gradient, the weights and each slot
        written = 1 + len(cls.slots)
        return read + written

    def cost(self, weights: Array) -> Cost:
        """An update does little arithmetic, so its time is that of moving its arrays."""
        return Cost(kernels=1, bytes=self.passes() * weights.nbytes)

    def ignores_zeros(self) -> bool:
        """Whether a weight whose gradient is zero stays as it is."""
        return False

    def _with_decay(self, g: Array, w: Array) -> Array:
        return g + self.wd * w if self.wd else g

    def _compensate_delay(self, g: Array, w: Array, pulled: Array) -> Array:
        """Most rules take a stale gradient as it is."""
        return g

    def _step(self, w: Array, g: Array, slots: dict[str, Array], t: int) -> None:
        """The rule itself: change one block of `w` and of each slot in place, for update number `t`."""
        raise NotImplementedError


OPTIMIZERS: dict[str, type[Optimizer]] = {}

_Rule = TypeVar("_Rule", bound=type[Optimizer])


def _register(rule: _Rule) -> _Rule:
    """Offer a rule by its name: in `create`, in the settings and on the dashboard."""
    OPTIMIZERS[rule.name] = rule
    return rule


@_register
@dataclass(kw_only=True)
class SGD(Optimizer):
    """Gradient descent with momentum: m ← μ·m - lr·d, then w ← w + m.

    The rate is inside the momentum, where PyTorch's is outside. The two agree until the rate changes.
    """

    name = "sgd"
    momentum: Fraction = 0.0

    def ignores_zeros(self) -> bool:
        return self.momentum == self.wd == 0

    def _step(self, w: Array, g: Array, slots: dict[str, Array], t: int) -> None:
        m = slots["momentum"]
        m *= self.momentum
        m -= self.learning_rate * self._with_decay(g, w)
        w += m


@_register
@dataclass(kw_only=True)
class NAG(SGD):
    """Nesterov's momentum looks a step ahead: m ← μ·m - lr·d, then w ← w + μ·m - lr·d."""

    name = "nag"

    def _step(self, w: Array, g: Array, slots: dict[str, Array], t: int) -> None:
        m = slots["momentum"]
        descent = self.learning_rate * self._with_decay(g, w)
        m *= self.momentum
        m -= descent
        w += self.momentum * m - descent


@_register
@dataclass(kw_only=True)
class Adam(Optimizer):
    """Steps scaled by running means m of d, and v of d²: w ← w - lr·√(1-β₂ᵗ)/(1-β₁ᵗ)·m/(√v + ε).

    Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).
    """

    name = "adam"
    slots = ("mean", "variance")
    learning_rate: NonNegative = 0.001
    beta1: Fraction = 0.9
    beta2: Fraction = 0.999
    epsilon: NonNegative = 1e-8

    def _step(self, w: Array, g: Array, slots: dict[str, Array], t: int) -> None:
        m, v = slots["mean"], slots["variance"]
        d = self._with_decay(g, w)
        m += (1 - self.beta1) * (d - m)
        v += (1 - self.beta2) * (d * d - v)
        # Both means start at zero, so early ones are too small. The rate corrects for that.
        rate = self.learning_rate * math.sqrt(1 - self.beta2**t) / (1 - self.beta1**t)
        w -= rate * m / (namespace(v).sqrt(v) + self.epsilon)


@_register
@dataclass(kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay bypasses the running means: w ← (1 - lr·wd)·w, then Adam with d = g.

    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).
    """

    name = "adamw"

    def _step(self, w: Array, g: Array, slots: dict[str, Array], t: int) -> None:
        w *= 1 - self.learning_rate * self.wd
        super()._step(w, g, slots, t)

    def _with_decay(self, g: Array, w: Array) -> Array:
        return g


@_register
@dataclass(kw_only=True)
class DCASGD(SGD):
    """SGD that corrects a stale gradient for how far the weights have moved since they were pulled.

    g² stands in for the Hessian's diagonal: g ← g + λ·g²·(w - pulled).
    Zheng et al., "Asynchronous Stochastic Gradient Descent with Delay Compensation" (2017).
    """

    name = "dcasgd"
    lamda: NonNegative = 0.04  # MXNet's spelling

    def _compensate_delay(self, g: Array, w: Array, pulled: Array) -> Array:
        return g + self.lamda * g * g * (w - pulled)


def create(name: str, **arguments: Any) -> Optimizer:
    """Make an optimizer by name, for `KVStore.set_optimizer`.

    `name` is `"sgd"`, `"nag"`, `"adam"`, `"adamw"` or `"dcasgd"`. The `arguments` have MXNet's names, which
    docs/kvstore.md#optimizers lists.
    """
    check_choice("optimizer", name, OPTIMIZERS)
    owner = f"The optimizer {name!r}"
    if "lr" in arguments:  # as `labkit.train` calls it
        raise ConfigError(f"{owner} has no argument 'lr'. Did you mean 'learning_rate'?")
    if "multi_precision" in arguments:  # which scripts for MXNet often give as None
        arguments["multi_precision"] = bool(arguments["multi_precision"])
    rule = OPTIMIZERS[name]
    return rule(**checked_arguments(owner, rule, arguments))
