"""Our collectives as calls to NCCL, in every dtype and for chunks of any size."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from cupy.cuda import nccl

from labkit.comm.collectives import split
from labkit.device import Array
from labkit.transport.gpu.events import Event, record_event
from labkit.transport.gpu.nccl_thread import NcclCall

_TOO_NARROW = ("bool", "int16", "uint16")  # NCCL has no such types


class NcclCollectives:
    """A `Library`. `run(calls, ready, nbytes)` makes the calls once the GPU is at the event `ready`."""

    def __init__(self, rank: int, size: int, run: Callable[[Sequence[NcclCall], Event, int], None]):
        self._rank = rank
        self._size = size
        self._run = run
        # Before the ranks meet, or NCCL would also wait for all that the main lane launches meanwhile.
        self._ready = record_event()

    def allreduce(self, x: Array) -> None:
        with self._summable(x) as terms:
            pointer = _pointer(terms)
            self._launch([NcclCall("allReduce", (pointer, pointer, *_sum_arguments(terms)))], x.nbytes)

    def reduce(self, x: Array, root: int) -> None:
        with self._summable(x) as terms:
            self._launch([_reduce(terms, root)], x.nbytes)

    def reduce_scatter(self, x: Array) -> None:
        with self._summable(x) as terms:
            chunks = split(terms, self._size)
            if _are_equal(chunks):
                mine = chunks[self._rank]
                calls = [NcclCall("reduceScatter", (_pointer(terms), _pointer(mine), *_sum_arguments(mine)))]
            else:
                calls = [_reduce(chunk, owner) for owner, chunk in enumerate(chunks) if chunk.size]
            self._launch(calls, x.nbytes)

    def broadcast(self, x: Array, root: int) -> None:
        self._launch([_broadcast(x, root)], x.nbytes)

    def allgather(self, chunks: Sequence[Array]) -> None:
        if _are_equal(chunks):
            mine = chunks[self._rank]
            calls = [NcclCall("allGather", (_pointer(mine), _pointer(chunks[0]), *_copy_arguments(mine)))]
        else:
            calls = [_broadcast(chunk, owner) for owner, chunk in enumerate(chunks) if chunk.size]
        self._launch(calls, sum(chunk.nbytes for chunk in chunks))

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        calls = [transfer("send", x, rank) for rank, x in sends.items()]
        calls += [transfer("recv", x, rank) for rank, x in receives.items()]
        if calls:
            self._run(calls, self._ready, sum(x.nbytes for x in [*sends.values(), *receives.values()]))

    def _launch(self, calls: Sequence[NcclCall], nbytes: int) -> None:
        if nbytes:  # which is the same on every rank
            self._run(calls, self._ready, nbytes)

    @contextmanager
    def _summable(self, x: Array) -> Iterator[Array]:
        """`x` in a type that NCCL can add: itself if it can be, else a copy that is written back."""
        if x.dtype.name not in _TOO_NARROW:
            yield x
            return
        wide = x.astype("int32")
        self._ready = record_event()
        yield wide
        x[...] = wide.astype(x.dtype)


def transfer(method: str, x: Array, peer: int) -> NcclCall:
    """`method` is "send" or "recv"."""
    return NcclCall(method, (_pointer(x), *_copy_arguments(x), peer))


def _reduce(x: Array, root: int) -> NcclCall:
    return NcclCall("reduce", (_pointer(x), _pointer(x), *_sum_arguments(x), root))


def _broadcast(x: Array, root: int) -> NcclCall:
    return NcclCall("broadcast", (_pointer(x), _pointer(x), *_copy_arguments(x), root))


def _pointer(x: Array) -> int:
    assert x.flags.c_contiguous, "NCCL knows nothing of strides"
    return x.data.ptr


def _copy_arguments(x: Array) -> tuple[int, int]:
    """The count and type for a call that only moves `x`. Bytes will do for any dtype."""
    return x.nbytes, nccl.NCCL_UINT8


def _sum_arguments(x: Array) -> tuple[int, int, int]:
    """The count, type and operation for a call that adds `x`. A complex number is two real ones."""
    if x.dtype.kind == "c":
        bits_of_each_part = 8 * x.dtype.itemsize // 2
        return 2 * x.size, getattr(nccl, f"NCCL_FLOAT{bits_of_each_part}"), nccl.NCCL_SUM
    return x.size, getattr(nccl, f"NCCL_{x.dtype.name.upper()}"), nccl.NCCL_SUM


def _are_equal(chunks: Sequence[Array]) -> bool:
    return len({chunk.size for chunk in chunks}) == 1
