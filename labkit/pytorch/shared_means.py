"""Cross-entropies whose divisors all workers share, for a loss that adds up several different means."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import cross_entropy, nll_loss
from torch.overrides import TorchFunctionMode


class SharedMeans(TorchFunctionMode):
    """Meanwhile, each mean cross-entropy is divided by `share(divisor)` in place of its own divisor."""

    def __init__(self, share: Callable[[torch.Tensor], torch.Tensor]):
        super().__init__()
        self._share = share

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_mean = function in (cross_entropy, nll_loss) and kwargs["reduction"] == "mean"
        if not is_mean or args[1].is_floating_point():
            return function(*args, **kwargs)
        _, labels = args
        counted = labels[labels != kwargs["ignore_index"]]
        weights = torch.ones_like(counted) if kwargs["weight"] is None else kwargs["weight"][counted]
        total = function(*args, **kwargs | {"reduction": "sum"})
        return total / self._share(weights.sum(dtype=torch.float64)).to(total.dtype)
