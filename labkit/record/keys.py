"""The `key` of a span in a model that is cut among workers. Verdicts and plots read it."""

import re

# Of a `wait`: what it was for. Any other key is a bucket's.
STAGE = "stage"  # another stage's activations or gradients; this is the pipeline's bubble
TENSOR = "tensor"  # a collective of tensor parallelism, whose own spans have this key too
GATHER = "gather"  # sharded weights
REDUCE = "reduce"  # the sum of sharded gradients

_PASS = re.compile(r"micro-batch (\d+)")


def pass_key(micro_batch: int, chunk: int, chunks: int, is_of_weights: bool = False) -> str:
    """Of a `forward`, a `backward` or a `send`."""
    of_chunk = f", chunk {chunk}" if chunks > 1 else ""
    return f"micro-batch {micro_batch}{of_chunk}{', weights' if is_of_weights else ''}"


def micro_batch_of(key: str) -> int | None:
    """
    >>> micro_batch_of(pass_key(3, 1, 2)), micro_batch_of("dense1")
    (3, None)
    """
    found = _PASS.match(key)
    return int(found[1]) if found else None
