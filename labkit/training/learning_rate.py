"""The learning rate of a step. It follows the samples seen, so it runs at one pace in every store."""

import math

from labkit.config.groups import UpdateSettings


def learning_rate(settings: UpdateSettings, passes: int, start: float, end: float) -> float:
    """The rate for a step that takes training from `start` to `end`, both in epochs.

    `passes` is how many local batches make the global one.
    Scaling and warm-up are from Goyal et al., "Accurate, Large Minibatch SGD" (2017).

    >>> learning_rate(UpdateSettings(lr=0.5, lr_scaling="linear", warmup_epochs=2), 4, 0.9, 1.0)
    1.0
    """
    rate = float(settings.lr(start) if callable(settings.lr) else settings.lr)
    if not 0 <= rate < math.inf:
        raise ValueError(f"lr({start:g}) gave {rate}, which is no learning rate")
    if settings.lr_scaling == "linear":
        rate *= passes
    elif settings.lr_scaling == "sqrt":
        rate *= math.sqrt(passes)
    if end < settings.warmup_epochs:
        rate *= end / settings.warmup_epochs
    drops = sum(start >= epoch for epoch in settings.lr_epochs)
    return rate * settings.lr_factor**drops
