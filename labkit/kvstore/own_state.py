"""The state of a model's own optimizer, on the worker or server that holds some of it."""

from labkit.device import Array
from labkit.kvstore.plain_state import flatten
from labkit.nn.own_optimizer import OwnOptimizer
from labkit.record.checkpoint import Part, Piece


def add_own_optimizer(piece: Piece, optimizer: OwnOptimizer, is_private: bool = False) -> None:
    """If it `is_private`, it is one of several whole states that differ, and not a part of a common one."""
    arrays: dict[str, Array] = {}
    state = flatten(optimizer.saved(), arrays, prefix=f"optimizer of {piece.label.holder}")
    piece.info = piece.info | {"own_optimizer": {"state": state, "private": is_private}}
    piece.arrays |= {Part(name): values for name, values in arrays.items()}


def own_optimizer_bytes(optimizer: OwnOptimizer | None) -> int:
    arrays: dict[str, Array] = {}
    flatten(optimizer and optimizer.saved(), arrays)
    return sum(values.nbytes for values in arrays.values() if values.ndim)
