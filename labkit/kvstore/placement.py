"""Which server holds which part of a key. It follows from the key and its size alone, so workers agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2s
from itertools import pairwise

from labkit.comm.collectives import boundaries
from labkit.device import Shape

# Arrays with fewer elements than this go whole to one server. The second figure is MXNet's.
_SPLIT_FROM = {"balanced": 256, "hashed": 1_000_000}
_SLICE = 1 << 20  # elements; an urgent message waits for at most one slice that is already on the wire


@dataclass(frozen=True)
class Place:
    server: int
    start: int
    stop: int


def place(
    key: str, size: int, servers: int, placement: str = "balanced", sliced: bool = False
) -> list[Place]:
    """Cut a key into shards.

    >>> place("3", 1000, servers=2)
    [Place(server=0, start=0, stop=500), Place(server=1, start=500, stop=1000)]
    >>> place("3", 1000, servers=2, placement="hashed")
    [Place(server=1, start=0, stop=1000)]
    """
    if size < max(_SPLIT_FROM[placement], servers):
        number = int(key) if key.isdecimal() else int.from_bytes(blake2s(key.encode()).digest()[:4])
        owners = [number * 9973 % servers]
    else:
        owners = list(range(servers))
    if sliced:
        owners *= max(1, math.ceil(size / len(owners) / _SLICE))
    cuts = pairwise(boundaries(size, len(owners)))
    return [Place(server, start, stop) for server, (start, stop) in zip(owners, cuts, strict=True)]


def shapes_between(shapes: Sequence[Shape], start: int, stop: int) -> list[Shape]:
    """The pieces of consecutive tensors that lie in a shard. Whole rows stay a matrix, for PowerSGD.

    >>> shapes_between([(4, 10), (4,)], 15, 42)
    [(5,), (2, 10), (2,)]
    """
    pieces: list[Shape] = []
    offset = 0
    for shape in shapes:
        size, row = math.prod(shape), math.prod(shape[1:])
        first, last = max(start - offset, 0), min(stop - offset, size)
        offset += size
        if first >= last:
            continue
        if last - first == size or len(shape) == 1:
            pieces.append(tuple(shape) if last - first == size else (last - first,))
            continue
        head = min(-first % row, last - first)
        rows, tail = divmod(last - first - head, row)
        pieces += [piece for piece in ((head,), (rows, row), (tail,)) if piece[0]]
    return pieces
