"""Batch norm, where a worker has only part of the batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from labkit.pytorch.modes import modes_kept
from labkit.pytorch.together import Together


def norms_in(module: torch.nn.Module, synchronised: bool | None = None) -> list[Any]:
    norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
    return [norm for norm in norms if synchronised in (None, isinstance(norm, torch.nn.SyncBatchNorm))]


@contextmanager
def with_too_few_samples(module: torch.nn.Module, samples: int) -> Iterator[None]:
    """An epoch's last batch may leave a worker one value a channel. Running statistics then stand in."""

    def before(norm: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        [x] = inputs
        if samples == 0 or x.numel() == x.shape[1]:
            norm.training = False

    with modes_kept(module), ExitStack() as hooks:
        for norm in norms_in(module, synchronised=False):
            hooks.callback(norm.register_forward_pre_hook(before).remove)
        yield


def synchronise(module: torch.nn.Module, together: Together | None, counts: Callable[[], bool]) -> None:
    """Have each `SyncBatchNorm` use all workers' samples. `counts()` is false while this one has none."""
    for norm in norms_in(module, synchronised=True):
        norm.forward = torch.compiler.disable(partial(_forward, norm, together, counts))


def _forward(
    norm: Any, together: Together | None, counts: Callable[[], bool], x: torch.Tensor
) -> torch.Tensor:
    if not norm.training or together is None:
        return _BatchNorm.forward(norm, x)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    axes = [0, *range(2, x.ndim)]  # all but the channels'
    variance, mean = (each.double() for each in torch.var_mean(wide, axes, correction=0))
    own_count = x.numel() / x.shape[1] if counts() else 0
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])
    count, total, total_of_squares = together.sum(own_count * moments)
    count = count.detach()
    mean = total / count
    variance = (total_of_squares / count - mean**2).clamp(min=0)
    if norm.track_running_stats:
        _track(norm, mean.detach(), variance.detach() * count / (count - 1).clamp(min=1))

    shape = [1, -1] + [1] * (x.ndim - 2)
    y = (wide - mean.to(wide.dtype).view(shape)) * (variance + norm.eps).rsqrt().to(wide.dtype).view(shape)
    if norm.affine:
        y = y * norm.weight.view(shape) + norm.bias.view(shape)
    return y.to(x.dtype)


def _track(norm: Any, mean: torch.Tensor, unbiased_variance: torch.Tensor) -> None:
    norm.num_batches_tracked += 1
    weight = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
    norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), weight)
    norm.running_var.lerp_(unbiased_variance.to(norm.running_var.dtype), weight)
