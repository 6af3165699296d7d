"""What a script's process holds, by kind."""

import math
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import psutil
import torch

from labkit.pytorch.script.link import Link
from labkit.record.tables import MemoryRow

_INTERVAL = 0.5  # seconds


class MemoryMeter:
    def __init__(self, link: Link):
        self.optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()  # those that have stepped
        self._link = link
        self._process = psutil.Process()
        self._peak = 0
        self._held: dict[str, int] = {}
        self._next_count = -math.inf

    def note_peak(self, gpu: torch.device | None) -> None:
        """For the start of a backward pass, when the most activations are held."""
        if self._link.time() > self._next_count:
            held = torch.cuda.max_memory_allocated(gpu) if gpu else self._process.memory_info().rss
            self._peak = max(self._peak, held)

    def count(
        self, model: torch.nn.Module | None, optimizer: torch.optim.Optimizer | None, gpu: torch.device | None
    ) -> None:
        """For the end of an update, while the gradients are still there."""
        if optimizer:
            self.optimizers.add(optimizer)
        now = self._link.time()
        if now < self._next_count:
            return
        self.note_peak(gpu)
        self._next_count = now + _INTERVAL
        weights = [*(model.parameters() if model is not None else ()), *self.trained()]
        slots = [slot for each in self.optimizers for state in each.state.values() for slot in _values(state)]
        held = {
            "weights": _bytes_of(weights),
            "gradients": _bytes_of(weight.grad for weight in weights if weight.is_leaf),
            "optimizer": _bytes_of(slots),
        }
        held["other"] = max(self._peak - sum(held.values()), 0)
        for kind in sorted(
            held, key=lambda kind: held[kind] > self._held.get(kind, 0)
        ):  # as in `MemoryCount`
            self._link.post(MemoryRow(self._link.start.rank, now, kind, held[kind]))
        self._held = held

    def trained(self) -> list[torch.Tensor]:
        return [
            weight for each in self.optimizers for group in each.param_groups for weight in group["params"]
        ]


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Of a DTensor, what this rank holds. Asking for the whole would be a collective."""
    return getattr(tensor, "_local_tensor", tensor)


def _values(state: Any) -> Iterable[Any]:
    return state.values() if isinstance(state, dict) else [state]


def _bytes_of(values: Iterable[Any]) -> int:
    """Each tensor counts once."""
    tensors = {id(value): local_part(value) for value in values if isinstance(value, torch.Tensor)}
    return sum(tensor.nbytes for tensor in tensors.values() if tensor.layout == torch.strided)
