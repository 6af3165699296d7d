"""A server's piece of a snapshot or a checkpoint."""

from collections.abc import Collection

from labkit.kvstore.messages import ShardName
from labkit.kvstore.own_state import add_own_optimizer
from labkit.kvstore.shard import Shard
from labkit.kvstore.update import slots_of
from labkit.nn.own_optimizer import OwnOptimizer
from labkit.record.checkpoint import Label, Part, Piece


def name_in_checkpoint(shard: ShardName) -> str:
    return f"{shard.key} from {shard.start}"


def piece_of(shards: Collection[Shard], own: OwnOptimizer | None, address: int, step: int) -> Piece:
    """Its arrays are the shards' own, and not copies."""
    piece = Piece(Label(step, "shards", address, address), {"t": {}, "reached": {}})
    for shard in shards:
        key, start = shard.name.key, shard.name.start
        piece.info["t"][key] = shard.state.get("t", 0)
        for slot, values in slots_of(shard.state).items():
            piece.arrays[Part(f"optimizer/{slot}", key, start)] = values
        if not shard.synchronous:  # else every worker has these weights, and all are at one step
            piece.arrays[Part("weights", key, start)] = shard.value
            piece.info["reached"][name_in_checkpoint(shard.name)] = dict(shard.reached)
    if own:
        add_own_optimizer(piece, own)
    return piece
