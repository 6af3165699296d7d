"""A training run's server. It gets the state of a model's own optimizer from rank 0, before all else."""

import json

import numpy as np

from labkit.comm.comm import Comm
from labkit.compression.compressors import Compressor
from labkit.device import Array
from labkit.kvstore.plain_state import flatten, unflatten
from labkit.kvstore.server import serve
from labkit.nn.model import Blueprint
from labkit.record.tensor_files import FileEntry, decode_tensors, encode_tensors


def serve_training(comm: Comm, compressor: Compressor | None, blueprint: Blueprint | None) -> None:
    """It is given the `blueprint` only of a model that has an optimizer of its own."""
    optimizer = blueprint.build_optimizer() if blueprint else None
    if optimizer:
        message = _group(comm).probe(0)
        with message as content:
            tensors = decode_tensors(content.tobytes(), "", FileEntry(**message.meta))
        optimizer.restore(unflatten(json.loads(tensors["outline"].tobytes()), tensors))
        del tensors
    serve(comm, compressor, optimizer)


def send_optimizer_state(comm: Comm, saved: list[object]) -> None:
    """From rank 0. `saved` is empty unless the run is resumed."""
    tensors: dict[str, Array] = {}
    outline = json.dumps(flatten(saved, tensors))
    content, entry = encode_tensors(tensors | {"outline": np.frombuffer(outline.encode(), "uint8")}, "")
    for server in comm.servers:
        _group(comm).send(np.frombuffer(content, "uint8"), server, dict(entry))


def _group(comm: Comm) -> Comm:
    return comm.group(range(comm.size), "optimizer")
