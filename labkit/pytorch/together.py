"""What the workers must do together within a pass, to equal one process with the whole batch."""

import io
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from labkit.comm.comm import Comm
from labkit.pytorch.aside import Aside


class Together:
    """Its methods are for use within `aside.run`."""

    def __init__(self, comm: Comm, aside: Aside):
        self._comm = comm.group(range(comm.size), "passes")
        self._aside = aside

    def sum(self, x: torch.Tensor) -> torch.Tensor:
        """Over all workers. Autograd can go back through it."""
        return _Sum.apply(x, self)

    def plain_sum(self, x: torch.Tensor) -> torch.Tensor:
        total = x.detach().cpu().numpy().copy()
        self._aside.on_rank(lambda: self._comm.allreduce(total))
        return torch.from_numpy(total).to(x.device)

    def whole_batch(self, mine: Any, samples: int) -> Any:
        """The outputs and targets of all workers, joined. Only this worker's own have a gradient.

        Each worker then has the whole loss, but it is weighed by that worker's share of the samples. That
        is right for the loss's own parameters. For the outputs it is made up for here.
        """
        leaves, structure = tree_flatten(mine)
        parts = self._gather([samples, [leaf.detach() for leaf in leaves]])
        total = sum(their_samples for their_samples, _ in parts)
        factor = total / max(samples, 1)
        parts[self._comm.rank][1] = [_Amplified.apply(leaf, factor) for leaf in leaves]
        of_workers = [theirs for their_samples, theirs in parts if their_samples]
        joined = [torch.cat(column) for column in zip(*of_workers, strict=True)]
        return tree_unflatten(joined, structure)

    def share_of(self, divisor: torch.Tensor, samples: int) -> torch.Tensor:
        """This worker's part of all workers' divisors, if that were shared out by samples."""
        total, all_samples = self._in_step([divisor.item() * (samples > 0), samples], has_ended=False)
        return torch.tensor(total * max(samples, 1) / all_samples or 1.0, dtype=torch.float64)

    def end_shares(self) -> None:
        """After a pass's last `share_of`."""
        self._in_step([0, 0], has_ended=True)

    def _in_step(self, numbers: list[float], has_ended: bool) -> list[float]:
        *totals, ended = self.plain_sum(torch.tensor([*numbers, has_ended], dtype=torch.float64)).tolist()
        if ended not in (0, self._comm.size):
            raise ValueError(
                "the workers' passes do not all have the same cross-entropies. Work each out in every pass, "
                "with ignore_index for the labels that are missing, or have forward= return (loss, count)"
            )
        return totals

    def share_changes(self, weights: torch.Tensor, before: torch.Tensor, counts: bool) -> None:
        """Give each weight the value that the forward pass of any worker has written to it."""
        changed = (weights != before) & counts
        values, workers = self.plain_sum(torch.stack([weights.double() * changed, changed.double()]))
        weights.copy_(torch.where(workers > 0, values / workers, before))

    def _gather(self, value: Any) -> list[Any]:
        file = io.BytesIO()
        torch.save(value, file)
        content = np.frombuffer(file.getbuffer(), "uint8")
        lengths = self._aside.on_rank(lambda: self._comm.allgather(np.array(content.size)))
        rows = self._aside.on_rank(lambda: self._comm.allgather(np.resize(content, lengths.max())))
        files = (io.BytesIO(row[:length]) for row, length in zip(rows, lengths, strict=True))
        return [torch.load(file, weights_only=True) for file in files]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, together: Together) -> torch.Tensor:
        context.together = together
        return together.plain_sum(x)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.together.plain_sum(gradient), None  # every worker's loss depends on this x


class _Amplified(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, factor: float) -> torch.Tensor:
        context.factor = factor
        return x.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient * context.factor, None
