"""A checkpoint, put together in the caller from the pieces that ranks send up. No rank touches a disk."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Piece:
    """One worker's state before a step."""

    rank: int
    step: int
    in_step: bool  # it belongs only with the other workers' pieces of the same step
    info: dict[str, Any]  # plain data, which JSON can hold
    tensors: dict[str, Any]


@dataclass
class Checkpoint:
    """Every worker's state, from which a run can be resumed."""

    step: int  # of the worker that is furthest behind
    info: list[dict[str, Any]]  # by rank
    tensors: dict[str, Any]  # named "rank/kind/..."

    def under(self, prefix: str) -> dict[str, Any]:
        """The tensors whose names start with `prefix`, by the rest of their names."""
        return {
            name.removeprefix(prefix): tensor
            for name, tensor in self.tensors.items()
            if name.startswith(prefix)
        }


class Assembler:
    """Holds pieces until there is one from every worker."""

    def __init__(self, workers: int):
        self._workers = workers
        self._by_step: dict[int, dict[int, Piece]] = {}  # of workers in step: by step, then by rank
        self._latest: dict[int, Piece] = {}  # of async workers, which need not be at one step: by rank

    def add(self, piece: Piece) -> Checkpoint | None:
        """Return a checkpoint if this piece completes one."""
        pieces = self._by_step.setdefault(piece.step, {}) if piece.in_step else self._latest
        pieces[piece.rank] = piece
        if len(pieces) < self._workers:
            return None
        if piece.in_step:
            del self._by_step[piece.step]
        return _join([pieces[rank] for rank in range(self._workers)])


def _join(pieces: list[Piece]) -> Checkpoint:
    tensors = {f"{piece.rank}/{name}": tensor for piece in pieces for name, tensor in piece.tensors.items()}
    step = min(piece.step for piece in pieces)
    return Checkpoint(step, [piece.info for piece in pieces], tensors)
