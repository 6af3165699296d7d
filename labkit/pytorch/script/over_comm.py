"""Each of PyTorch's collectives in terms of `Comm`'s, on arrays that share the tensors' memory."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch

from labkit.comm.channel import NOTHING
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm, about, collective
from labkit.device import Array
from labkit.pytorch.script.operations import Operation
from labkit.pytorch.tensors import dtype_name

_HALVES = (torch.float16, torch.bfloat16)  # NumPy sums the one slowly, and lacks the other
_OTHER_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "PRODUCT": torch.mul,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def run_collective(comm: Comm, operation: Operation, algorithm: Any) -> None:
    inputs, outputs, root = operation.inputs, operation.outputs, operation.peer
    comm = about(comm, operation.pytorchs_name, f"({operation.terms()})")  # which `Comm` then compares
    match operation.name:
        case "allreduce":
            for tensor in outputs:
                _allreduce(comm, tensor, operation.reduction, algorithm)
        case "reduce":
            for tensor in outputs:
                _allreduce(
                    comm, tensor if comm.rank == root else tensor.clone(), operation.reduction, algorithm
                )
        case "reduce_scatter":
            wholes = inputs if len(inputs) == len(outputs) else [_joined(inputs)]
            for whole, part in zip(wholes, outputs, strict=True):
                _reduce_scatter(comm, whole, part, operation.reduction, algorithm)
        case "allgather" if len(inputs) == len(outputs):
            for part, whole in zip(inputs, outputs, strict=True):
                _fill([whole], comm.allgather(_bytes_of(part)))
        case "allgather":
            _fill(outputs, comm.allgather(np.concatenate([_bytes_of(part) for part in inputs])))
        case "broadcast":
            for tensor in outputs:
                with _writable_bytes(tensor) as array:
                    comm.broadcast(array, root)
        case "gather":
            gathered = comm.gather(_bytes_of(inputs[0]), root)
            if gathered is not None:
                _fill(outputs, gathered)
        case "scatter":
            with _writable_bytes(outputs[0]) as array:
                comm.scatter(_bytes_of(_joined(inputs)) if comm.rank == root else None, array, root)
        case "alltoall":
            _all_to_all(comm, operation)
        case "barrier":
            comm.barrier()


def send(comm: Comm, operation: Operation) -> None:
    for tensor in operation.inputs:
        comm.send(_bytes_of(tensor), operation.peer)


def receive(comm: Comm, operation: Operation) -> None:
    for tensor in operation.outputs:
        with _writable_bytes(tensor) as array:
            comm.recv(array, operation.peer)


def _allreduce(comm: Comm, tensor: torch.Tensor, reduction: str, algorithm: Any) -> None:
    if reduction in _OTHER_REDUCTIONS:  # `Comm` only sums, and the others are seldom large
        every_ranks = tensor.new_empty((comm.size, *tensor.shape))
        _fill([every_ranks], comm.allgather(_bytes_of(tensor)))
        tensor.copy_(reduce(_OTHER_REDUCTIONS[reduction], every_ranks))
        return
    total = _summable(tensor, reduction)
    comm.allreduce(_array_of(total), algorithm)
    if reduction == "AVG":
        total /= comm.size
    if total is not tensor:
        tensor.copy_(total)


def _reduce_scatter(
    comm: Comm, whole: torch.Tensor, part: torch.Tensor, reduction: str, algorithm: Any
) -> None:
    if whole.numel() != comm.size * part.numel():
        raise ValueError(f"reduce_scatter needs {comm.size} x {part.numel()} values, and got {whole.numel()}")
    if reduction in _OTHER_REDUCTIONS:
        whole = whole.clone()
        _allreduce(comm, whole, reduction, algorithm)
        own = whole.reshape(comm.size, -1)[comm.rank]
    else:
        own = torch.from_numpy(comm.reduce_scatter(_array_of(_summable(whole, reduction))))
    part.copy_((own / comm.size if reduction == "AVG" else own).reshape(part.shape))


def _all_to_all(comm: Comm, operation: Operation) -> None:
    sent: Sequence[torch.Tensor] = operation.inputs
    received: Sequence[torch.Tensor] = operation.outputs
    if "input_split_sizes" in operation.arguments:  # each side is one tensor, to be cut along its first axis
        sent = _cut(sent[0], operation.arguments["input_split_sizes"], comm.size)
        received = _cut(received[0], operation.arguments["output_split_sizes"], comm.size)
    others = [rank for rank in range(comm.size) if rank != comm.rank]
    with collective(comm, "alltoall", NOTHING) as channel:
        lent = [channel.isend(_bytes_of(sent[rank]), rank) for rank in others]
        _fill([received[comm.rank]], _bytes_of(sent[comm.rank]))
        for rank in others:
            with _writable_bytes(received[rank]) as array:
                channel.recv(array, rank)
        wait_all(lent)


def _cut(tensor: torch.Tensor, sizes: list[int], parts: int) -> Sequence[torch.Tensor]:
    return tensor.split(sizes or [len(tensor) // parts] * parts)


def _summable(tensor: torch.Tensor, reduction: str) -> torch.Tensor:
    if reduction not in ("SUM", "AVG"):
        raise NotImplementedError(f'backend="labkit" has no ReduceOp.{reduction}')
    return (tensor.float() if tensor.dtype in _HALVES else tensor).contiguous()


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


class _Memory:
    """A contiguous tensor's, as NumPy reads it. `Tensor.numpy()` would stop FSDP from ever freeing it."""

    def __init__(self, tensor: torch.Tensor):
        self._tensor = tensor  # which must live as long as the array
        address, is_read_only = tensor.data_ptr(), False
        self.__array_interface__ = {
            "data": (address, is_read_only),
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
        }


def _bytes_of(tensor: torch.Tensor) -> Array:
    """Flat, and a view if the tensor is contiguous. Bytes can stand for any dtype."""
    return np.asarray(_Memory(tensor.contiguous())) if tensor.numel() else np.empty(0, "uint8")


def _array_of(tensor: torch.Tensor) -> Array:
    return _bytes_of(tensor).view(dtype_name(tensor.dtype))


@contextmanager
def _writable_bytes(tensor: torch.Tensor) -> Iterator[Array]:
    contiguous = tensor.contiguous()
    yield _bytes_of(contiguous)
    if contiguous is not tensor:
        tensor.copy_(contiguous)


def _fill(tensors: Sequence[torch.Tensor], content: Array) -> None:
    """Deal these bytes out to the tensors, in order."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in tensors]
    if sum(sizes) != content.size:
        raise ValueError(f"the outputs have room for {sum(sizes)} bytes, and the ranks gave {content.size}")
    for tensor, part in zip(tensors, np.split(content.reshape(-1), np.cumsum(sizes)[:-1]), strict=True):
        with _writable_bytes(tensor) as array:
            array[...] = part
