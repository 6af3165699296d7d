"""How many samples a step of a script trains on."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch

from labkit.pytorch.script.sharing import Sharing

_DEEPEST = 4  # levels of lists and dicts in which to look for a tensor


class Samples:
    """They are counted as they go into the model: the first module that a step runs with gradients."""

    def __init__(self, rank: int):
        self.model: torch.nn.Module | None = None  # of the latest step
        self.sharing = Sharing()
        self._rank = rank
        self._seen_training: WeakSet[torch.nn.Module] = WeakSet()
        self._counted = 0
        self._loaded = 0
        self._has_model = False
        self._batch_size: int | None = None  # of the loader that was last read

    def is_training(self, module: torch.nn.Module) -> bool:
        """Some scripts validate with gradients on, and some train in eval mode."""
        if module.training:
            self._seen_training.add(module)
        return torch.is_grad_enabled() and (module.training or module not in self._seen_training)

    def note_batch(self, batch: Any, batch_size: int | None) -> None:
        self._batch_size = batch_size
        self._loaded += self._length_of(first_tensor(batch))

    def note_forward(self, module: torch.nn.Module, first_input: torch.Tensor | None) -> None:
        if not self._has_model:
            self.model, self._has_model = module, True
        if module is self.model:
            self._counted += self._length_of(first_input)

    def _length_of(self, tensor: torch.Tensor | None) -> int:
        """The batch is not the first axis of a recurrent net's input, nor of a graph's."""
        first_axis = tensor.size(0) if tensor is not None and tensor.ndim else None
        return min(filter(None, [first_axis, self._batch_size]), default=0)

    def take(self) -> int | None:
        """The step's count, or None if nothing has shown it. Ranks that share samples each count a part."""
        total = self._counted or self._loaded
        self._counted = self._loaded = 0
        self._has_model = False
        self._batch_size = None
        ranks = self.sharing.ranks
        each, left_over = divmod(total, ranks)
        return each + (self._rank % ranks < left_over) if total else None


def first_tensor(value: Any, depth: int = 0) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, tuple | list) and depth < _DEEPEST:
        for item in value:
            if (found := first_tensor(item, depth + 1)) is not None:
                return found
    return None
