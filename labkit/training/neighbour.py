"""Each worker keeps the little that only its neighbour has, so that the neighbour's loss costs no steps.

That is the model's buffers, such as batch norm's running means. Residuals and a strategy's state are as
large as the model, and too dear to send at every step.
"""

import numpy as np

from labkit.comm.comm import Comm
from labkit.comm.keeper import on_host
from labkit.record.checkpoint import Piece


def swap_with_neighbours(comm: Comm, own: Piece) -> list[Piece]:
    """Return the left neighbour's piece, or nothing if it has more of its own than buffers."""
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    buffers = {} if own.info["private"] else own.with_arrays(on_host).arrays
    outline = [own.info["private"], [buffer.nbytes for buffer in buffers.values()]]
    content = b"".join(buffer.tobytes() for buffer in buffers.values())

    comm.send(np.frombuffer(content, "uint8"), right, outline)
    message = comm.probe(left)
    with message as payload:
        received = payload.copy()
    if own.info["private"] or message.meta != outline:
        return []

    theirs = Piece(own.label._replace(owner=left), own.info)
    start = 0
    for part, ours in buffers.items():
        stop = start + ours.nbytes
        theirs.arrays[part] = received[start:stop].copy().view(ours.dtype).reshape(ours.shape)
        start = stop
    return [theirs]
