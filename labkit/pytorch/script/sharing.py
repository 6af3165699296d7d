"""Telling from a script's transfers that several ranks work on the same samples."""

import math

import torch

from labkit.pytorch.script.operations import Operation


class Sharing:
    """Tensor parallelism sums activations within a forward pass. A pipeline sends them on after one."""

    def __init__(self) -> None:
        self.is_pipeline = False
        self._sizes: dict[str, int] = {}  # of each group whose ranks share
        self._senders: int | None = None  # the size of the group of a receive since the last forward pass
        self._is_in_forward = False

    @property
    def ranks(self) -> int:
        """How many work on each sample."""
        return math.prod(self._sizes.values())

    def begin_forward(self, first_input: torch.Tensor | None) -> None:
        self._is_in_forward = True
        if self._senders and first_input is not None and first_input.requires_grad:
            self._note_pipeline(self._senders)
        self._senders = None

    def end_forward(self) -> None:
        self._is_in_forward = False

    def note(self, operation: Operation, is_between_passes: bool) -> None:
        is_sum = operation.name in ("allreduce", "reduce_scatter")
        if is_sum and self._is_in_forward and operation.example.ndim > 1:
            self._sizes[operation.group.group_name] = operation.group.size()
        elif operation.name == "send" and is_between_passes:
            self._note_pipeline(operation.group.size())
        elif operation.name == "recv":
            self._senders = operation.group.size()

    def _note_pipeline(self, stages: int) -> None:
        self._sizes["pipeline"] = stages
        self.is_pipeline = True
