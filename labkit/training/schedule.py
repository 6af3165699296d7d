"""The learning rate of a step. It follows the samples seen, so it runs at one pace in every store."""

import math

from labkit.config.settings import Config
from labkit.optimizer import OPTIMIZERS, Optimizer


def learning_rate(config: Config, start: float, end: float) -> float:
    """The rate for a step that takes training from `start` to `end`, both in epochs.

    Scaling and warm-up are from Goyal et al., "Accurate, Large Minibatch SGD" (2017).

    >>> learning_rate(Config(lr=0.5, workers=4, lr_scaling="linear", warmup_epochs=2), 0.9, 1.0)
    1.0
    """
    rate = float(config.lr(start) if callable(config.lr) else config.lr)
    if not 0 <= rate < math.inf:
        raise ValueError(f"lr({start:g}) gave {rate}, which is no learning rate")
    growth = config.workers * config.accumulate  # of the global batch over the local one
    rate *= {None: 1, "linear": growth, "sqrt": math.sqrt(growth)}[config.lr_scaling]
    if end < config.warmup_epochs:
        rate *= end / config.warmup_epochs
    return rate * config.lr_factor ** sum(start >= epoch for epoch in config.lr_epochs)


def optimizer_for(config: Config, rate: float, loss_scale: float) -> Optimizer:
    rule = OPTIMIZERS[config.optimizer]
    momentum = {"beta1" if hasattr(rule, "beta1") else "momentum": config.momentum}
    shared = {"learning_rate": rate, "wd": config.wd, "rescale_grad": 1 / loss_scale}
    if hasattr(rule, "lamda"):
        shared["lamda"] = config.lamda
    return rule(**shared, **momentum, multi_precision=True)  # type: ignore[arg-type]
