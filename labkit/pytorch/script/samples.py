"""How many samples a step of a script trains on."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch

from labkit.pytorch.script.sharing import Sharing

_DEEPEST = 4  # levels of lists and dicts in which to look for a tensor
_MOST_AHEAD = 1024  # batches of one loader that a script may have fetched and not yet used


class Samples:
    """A batch counts when the first pass after its loading begins, which may be a step later.

    With no DataLoader, they are counted as they go into the model: the first module that a step trains.
    """

    def __init__(self, rank: int):
        self.model: torch.nn.Module | None = None  # of the latest step
        self.sharing = Sharing()
        self._rank = rank
        self._seen_training: WeakSet[torch.nn.Module] = WeakSet()
        # By the id of each loader that is in use: the sizes of its batches that no pass has taken yet.
        self._unused: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_AHEAD))
        self._read_in_step: set[int] = set()
        self._last_read = 0
        self._was_validated = False  # since the last reading, with no training after it
        self._from_loaders = 0
        self._into_model = 0
        self._has_model = False
        self._is_in_pass = False  # from a forward pass until its backward one, or the next batch

    def is_training(self, module: torch.nn.Module) -> bool:
        """Some scripts validate with gradients on, and some train in eval mode."""
        module = unwrapped(module)
        if module.training:
            self._seen_training.add(module)
        return torch.is_grad_enabled() and (module.training or module not in self._seen_training)

    def note_epoch(self, loader: int) -> None:
        self._unused.pop(loader, None)

    def note_reading(self, loader: int) -> None:
        if self._was_validated:
            self._unused.pop(self._last_read, None)
        self._was_validated = False
        self._is_in_pass = False
        self._last_read = loader
        self._read_in_step.add(loader)

    def note_batch(self, loader: int, size: int) -> None:
        self._unused[loader].append(size)

    def note_validation(self) -> None:
        """The pass may yet prove to be a teacher's, if its batch is trained on before the next is read."""
        self._was_validated = True

    def note_forward(self, module: torch.nn.Module, inputs: Any) -> None:
        self._begin_pass()
        if not self._has_model:
            self.model, self._has_model = module, True
        if module is self.model:
            self._into_model += length_of(inputs)

    def note_backward(self) -> None:
        if not self._has_model:  # the forward pass was compiled, and so not seen
            self._begin_pass()
        self._is_in_pass = False

    def take(self, may_reuse_batch: bool) -> int | None:
        """The step's count, or None if nothing has shown it. Ranks that share samples each count a part."""
        total = self._from_loaders or (0 if may_reuse_batch and self._unused else self._into_model or None)
        if not may_reuse_batch:
            for loader in self._unused.keys() - self._read_in_step:
                del self._unused[loader]
        self._read_in_step.clear()
        self._from_loaders = self._into_model = 0
        self._has_model = self._is_in_pass = False
        if total is None:
            return None
        each, left_over = divmod(total, self.sharing.ranks)
        return each + (self._rank % self.sharing.ranks < left_over)

    def _begin_pass(self) -> None:
        self._was_validated = False
        if not self._is_in_pass:
            self._is_in_pass = True
            self._from_loaders += sum(sizes.popleft() for sizes in self._unused.values() if sizes)


def unwrapped(module: Any) -> torch.nn.Module:
    """The model within DDP's and `torch.compile`'s wrappers."""
    while True:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            module = module.module
        elif "_orig_mod" in module._modules:
            module = module._orig_mod
        else:
            return module


def length_of(batch: Any) -> int:
    """A guess: the first axis of its first tensor. 0 if it has none."""
    tensor = first_tensor(batch)
    return tensor.size(0) if tensor is not None and tensor.ndim else 0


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
