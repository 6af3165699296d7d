"""Training mode and eval mode, which each part of a module has by itself."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

Modes = list[tuple[torch.nn.Module, bool]]  # each part, the whole first, and whether it is in training mode


def modes_of(module: torch.nn.Module) -> Modes:
    return [(part, part.training) for part in module.modules()]


def restore_modes(modes: Modes) -> None:
    module, was_training = modes[0]
    if module.training != was_training:
        module.train(was_training)  # which a module may have overridden, to undo what `eval` did
    for part, training in modes:
        if part.training != training:
            part.training = training


@contextmanager
def modes_kept(module: torch.nn.Module) -> Iterator[None]:
    """Afterwards each part is in training mode just if it was before, so a frozen batch norm stays so."""
    modes = modes_of(module)
    try:
        yield
    finally:
        restore_modes(modes)


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    with modes_kept(module):
        module.eval()
        yield
