"""A checkpoint, and the pieces of which the caller makes one. No rank touches a disk."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

ANYONE = -1  # the owner of a piece that is the same on every worker

Kind = Literal[
    "replica",  # what all workers hold alike, such as the weights
    "own",  # what one worker holds for itself, such as its place in the data and its residuals
    "shards",  # what a server holds
    "weights",  # only the weights, by name: too little to train on from, but enough to use
]


class Label(NamedTuple):
    """What a piece is. Labels alone tell whether some pieces make a whole state."""

    step: int  # it is the state before this step
    kind: Kind
    owner: int  # the address whose state it is
    holder: int  # the address that has it, which may be the owner's neighbour


class Part(NamedTuple):
    """Where an array belongs: from `start` on in a `bucket`, or with no bucket, under its own `name`."""

    name: str  # such as "weights", "optimizer/momentum" or "buffers/norm1.mean"
    bucket: str = ""
    start: int = 0


@dataclass
class Piece:
    """Some of one rank's state."""

    label: Label
    info: dict[str, Any] = field(default_factory=dict)  # plain data, which JSON can hold
    arrays: dict[Part, Any] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())

    def with_arrays(self, convert: Any) -> "Piece":
        """This piece, with `convert(array)` in place of each array."""
        return replace(self, arrays={part: convert(array) for part, array in self.arrays.items()})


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

    def weights(self) -> dict[str, Any]:
        """As `Run.weights` gives them: by the model's own names, and the mean where replicas differ."""
        sources = self.info[0].get("exported") or {
            name: f"{kind}/{name}" for kind in ("weights", "buffers") for name in self.under(f"0/{kind}/")
        }
        return {name: self._mean_of(source) for name, source in sources.items()}

    def _mean_of(self, source: str) -> Any:
        names = (f"{rank}/{source}" for rank in range(len(self.info)))
        first, *others = [self.tensors[name] for name in names if name in self.tensors]
        if not others or first.dtype.kind != "f":
            return first
        return np.asarray(np.mean([first, *others], axis=0), first.dtype)
