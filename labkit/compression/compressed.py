"""Allreduce of compressed gradients.

Packed values cannot be added, so the ring's hop-by-hop sums do not apply. What can be done instead
depends on the compressor, and decides whether it still pays at large N.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from labkit.comm import native
from labkit.comm.collectives import split
from labkit.comm.comm import Comm, collective
from labkit.compression.codec import Codec
from labkit.compression.compressors import Compressor, Narrowing, PowerSGD
from labkit.device import Array, Cost, Shape


def allreduce(
    comm: Comm, x: Array, compressor: Compressor, shapes: Sequence[Shape], state: dict[str, Any]
) -> None:
    if isinstance(compressor, Narrowing):
        narrow_reduce_scatter(comm, x, compressor)
        narrow_allgather(comm, x, compressor)
        return
    codec = Codec(comm, compressor, shapes, state)
    if isinstance(compressor, PowerSGD):
        low_rank_allreduce(comm, x, compressor, codec, shapes)
    else:
        gathered_allreduce(comm, x, codec)


def gathered_allreduce(comm: Comm, x: Array, codec: Codec) -> None:
    """Give every rank every packed gradient, to unpack and sum. This works for any compressor.

    Cost per rank: N-1 messages of the packed size. That grows with N, until it is worse than the ring.
    """
    with comm.work("copy", Cost(kernels=1, bytes=4 * x.nbytes)):
        packed = codec.pack(x)
    gathered = comm.allgather(packed)
    with comm.work("copy", Cost(kernels=comm.size, bytes=2 * comm.size * x.nbytes)):
        for rank in range(comm.size):
            codec.unpack(gathered[rank], x, add=rank > 0)


def low_rank_allreduce(comm: Comm, x: Array, power: PowerSGD, codec: Codec, shapes: Sequence[Shape]) -> None:
    """PowerSGD's factors are linear in the gradient, so an ordinary allreduce can sum them.

    Cost per rank: two allreduces, of all the Ps and of all the Qs.
    """
    ends = [[0, *accumulate(sizes)] for sizes in zip(*map(power.factor_sizes, shapes), strict=True)]
    all_p, all_q = (comm.empty_like(x, side[-1]) for side in ends)
    factors = []
    for (i, owed), (_, out) in zip(codec.tensors(codec.with_residual(x)), codec.tensors(x), strict=True):
        p, q = all_p[ends[0][i] : ends[0][i + 1]], all_q[ends[1][i] : ends[1][i + 1]]
        if q.size:
            m, p, q = owed.reshape(len(owed), -1), p.reshape(-1, power.rank), q.reshape(-1, power.rank)
            p[...] = power.left(m, codec.state_of(i))
        else:
            m, p[...], owed[...] = None, owed.reshape(-1), 0
        factors.append((i, m, p, q, out))
    comm.allreduce(all_p)
    for _, m, p, q, _ in factors:
        if m is not None:
            p[...], q[...] = power.right(m, p)
            m -= p @ q.T
    comm.allreduce(all_q)
    for i, m, p, q, out in factors:
        out[...] = (p if m is None else p @ q.T).reshape(out.shape)
        if m is not None:
            power.remember(q, codec.state_of(i))


def narrow_reduce_scatter(comm: Comm, x: Array, narrow: Compressor) -> None:
    """Send each chunk straight to its owner, who sums in float32. A ring would round at every hop.

    Cost per rank: N-1 messages and (N-1)/N of the packed array.
    """
    chunks, codecs, wire = _narrowed(comm, x, narrow)
    others = [(comm.rank + hop) % comm.size for hop in range(1, comm.size)]
    codec, total = codecs[comm.rank], chunks[comm.rank]
    with collective(comm, "reduce_scatter", wire) as channel:
        theirs = {rank: codecs[rank].pack(chunks[rank]) for rank in others}
        for packed in native.all_to_all(channel, theirs, like=wire[: codec.nbytes]):
            codec.unpack(packed, total, add=True)


def narrow_allgather(comm: Comm, x: Array, narrow: Compressor, keep_own: bool = False) -> None:
    """The ring's allgather, packed. A rank rounds its own chunk too, to match, unless it is to `keep_own`."""
    chunks, codecs, wire = _narrowed(comm, x, narrow)
    starts = [0, *accumulate(codec.nbytes for codec in codecs)]
    packed = [wire[starts[rank] : starts[rank + 1]] for rank in range(comm.size)]
    with collective(comm, "allgather", wire, ring=True) as ring:
        packed[comm.rank][...] = codecs[comm.rank].pack(chunks[comm.rank])
        native.allgather(ring, packed)
        for rank in range(comm.size):
            if not (keep_own and rank == comm.rank):
                codecs[rank].unpack(packed[rank], chunks[rank])


def _narrowed(comm: Comm, x: Array, narrow: Compressor) -> tuple[list[Array], list[Codec], Array]:
    """The chunks of `x`, a codec for each, and room for them all when packed."""
    chunks = split(x, comm.size)
    codecs = [Codec(comm, narrow, [chunk.shape], {}) for chunk in chunks]
    return chunks, codecs, comm.empty_like(x, sum(codec.nbytes for codec in codecs), "uint8")
