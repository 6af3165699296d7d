"""From the pieces of a whole state to a checkpoint, in the caller. `resuming` is the way back.

Weights, optimizer state and residuals are saved by parameter name, so they outlive a change of buckets,
servers, workers or store. What else a strategy or compressor keeps makes sense only in the same layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from labkit.device import Array
from labkit.kvstore.traits import Traits
from labkit.nn.model import LayerInfo, parameter_views
from labkit.record.checkpoint import ANYONE, Checkpoint, Part, Piece
from labkit.training.progress import Place

_SAVED = ("step", "seen", "epoch", "losses", "loss_scale", "t", "own")  # of each worker's info


@dataclass
class Assembly:
    layers: Sequence[LayerInfo]
    traits: Traits
    samples: int | None  # in the training set, if that is known
    has_values: bool  # a `Profile` has none to save

    def join(self, pieces: list[Piece], starts: Sequence[Place]) -> Checkpoint:
        """`starts` are where the group's workers began."""
        [replica] = [piece for piece in pieces if piece.label.kind == "replica"]
        shards = [piece for piece in pieces if piece.label.kind == "shards"]
        own = _by_worker(pieces, len(starts))

        info = [{name: piece.info[name] for name in _SAVED} for piece in own]
        info[0]["exported"] = replica.info["exported"]
        if "callbacks" in replica.info:
            info[0]["callbacks"] = replica.info["callbacks"]
        holders = [*enumerate(own), *((0, piece) for piece in [replica, *shards])]
        if states := [
            each.info["own_optimizer"] | {"rank": rank}
            for rank, each in holders
            if "own_optimizer" in each.info
        ]:
            info[0]["own_optimizer"] = states
        for piece in shards:
            info[0]["t"] = info[0]["t"] | piece.info["t"]
        if not self.traits.in_step:
            reached = info[0]["reached"] = _reached_by_shard(shards, starts)
            for rank, start in enumerate(starts):
                info[rank] |= self._place_on_servers(reached, rank, start, info[rank]["epoch"])._asdict()

        tensors = self._tensors(holders, replica.info["buckets"]) if self.has_values else {}
        return Checkpoint(min(each["step"] for each in info), info, tensors)

    def _place_on_servers(
        self, reached: dict[str, list[list[int]]], rank: int, start: Place, epoch: int
    ) -> Place:
        """An async worker's step counts once every shard has applied its push."""
        step, seen = min(by_rank[rank] for by_rank in reached.values())
        if step == start.step:
            return start
        return Place(step, seen, epoch=(seen - 1) // self.samples if self.samples else epoch)

    def _tensors(self, holders: list[tuple[int, Piece]], bucket_starts: dict[str, int]) -> dict[str, Array]:
        tensors = {}
        flats: dict[str, Array] = {}  # each laid out like the weights
        size = sum(layer.size for layer in self.layers)
        for rank, piece in holders:
            for part, values in piece.arrays.items():
                is_shared = part.name.startswith("optimizer/") and not self.traits.local
                name = f"{0 if is_shared else rank}/{part.name}"
                if not part.bucket:
                    tensors[name] = values
                    continue
                if name not in flats:
                    flats[name] = np.zeros(size, values.dtype)
                start = bucket_starts[part.bucket] + part.start
                flats[name][start : start + values.size] = values

        for kind, flat in flats.items():
            for name, values in parameter_views(self.layers, flat):
                tensors[f"{kind}/{name}"] = values
        return tensors


def _reached_by_shard(shards: list[Piece], starts: Sequence[Place]) -> dict[str, list[list[int]]]:
    """For each shard and async worker, the first step not yet applied, and the samples before that."""
    return {
        shard: [list(reached.get(rank, (start.step, start.seen))) for rank, start in enumerate(starts)]
        for piece in shards
        for shard, reached in piece.info["reached"].items()
    }


def _by_worker(pieces: list[Piece], workers: int) -> list[Piece]:
    """A worker with no piece gets another's, less what a compressor had kept for that one."""
    own = {piece.label.owner: piece for piece in pieces if piece.label.kind == "own"}
    other = own.get(ANYONE) or own[min(own)]
    buffers: dict[Part, Any] = {
        part: values for part, values in other.arrays.items() if part.name.startswith("buffers/")
    }
    stand_in = Piece(other.label, {name: other.info[name] for name in _SAVED} | {"own": {}}, buffers)
    return [own.get(rank, stand_in) for rank in range(workers)]


def is_finite(checkpoint: Checkpoint) -> bool:
    """A run that has diverged keeps its last good checkpoint."""
    weights = (values for name, values in checkpoint.tensors.items() if name.split("/")[1] == "weights")
    return all(np.isfinite(values).all() for values in weights)
