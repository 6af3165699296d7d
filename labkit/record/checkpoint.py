"""A checkpoint, put together in the caller from the pieces that ranks send up. No rank touches a disk."""

from dataclasses import dataclass
from typing import Any


@dataclass
class Piece:
    """One worker's state before a step."""

    rank: int
    step: int
    in_step: bool  # it belongs only with the other workers' pieces of the same step
    info: dict[str, Any]
    tensors: dict[str, Any]


@dataclass
class Checkpoint:
    step: int
    info: list[dict[str, Any]]  # by rank
    tensors: dict[str, Any]  # named "rank/kind/..."

    def under(self, prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): x for name, x in self.tensors.items() if name.startswith(prefix)}


class Assembler:
    def __init__(self, workers: int):
        self._workers = workers
        self._sets: dict[int, dict[int, Piece]] = {}  # by step, then rank

    def add(self, piece: Piece) -> Checkpoint | None:
        """Return a checkpoint if this piece completes one. Async workers each count with their latest."""
        step = piece.step if piece.in_step else -1
        pieces = self._sets.setdefault(step, {})
        pieces[piece.rank] = piece
        if len(pieces) < self._workers:
            return None
        if piece.in_step:
            del self._sets[step]
        ordered = [pieces[rank] for rank in range(self._workers)]
        tensors = {f"{each.rank}/{name}": x for each in ordered for name, x in each.tensors.items()}
        return Checkpoint(min(each.step for each in ordered), [each.info for each in ordered], tensors)
