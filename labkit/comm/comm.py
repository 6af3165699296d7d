"""`Comm`: a channel, plus collectives that take any array and check that all ranks agree."""

import copy
from collections.abc import Sequence
from functools import cache, partial
from typing import Self

from labkit.comm import collectives, native
from labkit.comm.allreduce import (
    ALGORITHMS,
    Algorithm,
    all_pairs_allreduce,
    choose_algorithm,
    ring_allreduce,
    suits_all_pairs,
)
from labkit.comm.channel import NOTHING, Channel, check_array
from labkit.comm.collectives import Chunks
from labkit.comm.work import Work
from labkit.device import Array, is_contiguous
from labkit.errors import check_choice


class Comm(Channel):
    """What each rank is handed, with which to reach the others.

    The methods from `allreduce` on are collectives, which all workers of a group must call in the same order.
    If two ranks disagree on the operation, the size or the dtype, they get an error that names both calls.
    """

    _key = ""  # which array its collectives are for; see `about`
    _terms = ""

    def allreduce(self, x: Array, algorithm: str | Algorithm = "auto") -> None:
        """Replace `x` with the sum of every rank's `x`.

        `algorithm` is a name from docs/algorithms.md#collectives, or your own function of `(comm, x)`.
        """
        check_array(x)
        name, function = self._find_algorithm(algorithm, x)
        ring, is_auto = function is ring_allreduce or function is all_pairs_allreduce, algorithm == "auto"
        with collective(self, "allreduce", x, f", algorithm={name}", ring, is_auto) as comm, _flat(x) as flat:
            if is_auto and comm._try_native_allreduce(flat):
                return
            function(comm, flat)

    def broadcast(self, x: Array, root: int = 0) -> None:
        """Replace `x` on every rank with the `x` of the rank `root`."""
        details = self._root_argument(root)
        with (
            collective(self, "broadcast", x, details, is_native=True) as comm,
            _flat(x, write_back=self.rank != root) as flat,
        ):
            native.broadcast(comm, flat, root)

    def reduce(self, x: Array, root: int = 0) -> None:
        """Replace `x` on the rank `root` with the sum of every rank's `x`. The others keep theirs."""
        total = x if self.rank == root else self._copy_of(x)
        details = self._root_argument(root)
        with collective(self, "reduce", x, details, is_native=True) as comm, _flat(total) as flat:
            native.reduce(comm, flat, root)

    def gather(self, x: Array, root: int = 0) -> Array | None:
        """On the rank `root`, return every rank's `x`, stacked along a new first axis. Others get None."""
        with (
            collective(self, "gather", x, self._root_argument(root)) as comm,
            _flat(x, write_back=False) as flat,
        ):
            if self.rank != root:
                native.gather(comm, flat, [], root)
                return None
            out = self.empty_like(x, (self.size, *x.shape))
            native.gather(comm, flat, self._rows(out), root)
            return out

    def scatter(self, x: Array | None, out: Array, root: int = 0) -> None:
        """Deal out the `x` of the rank `root`, so that each rank r gets `x[r]` in its `out`.

        The other ranks may pass None as `x`.
        """
        with collective(self, "scatter", out, self._root_argument(root)) as comm, _flat(out) as flat:
            chunks: Sequence[Array] = []
            if self.rank == root:
                check_array(x)
                assert x is not None
                if x.size != self.size * out.size or x.dtype != out.dtype:
                    raise ValueError(
                        f"scatter needs {self.size} x {out.size} {out.dtype} values on the root, "
                        f"and got {x.size} {x.dtype} values"
                    )
                chunks = self._rows(x if is_contiguous(x) else x.flatten())
            native.scatter(comm, chunks, flat, root)

    def allgather(self, x: Array) -> Array:
        """Return every rank's `x`, stacked along a new first axis."""
        with collective(self, "allgather", x, ring=True) as comm:
            out = self.empty_like(x, (self.size, *x.shape))
            chunks = self._rows(out)
            chunks[self.rank][...] = x.reshape(-1)
            native.allgather(comm, chunks)
        return out

    def reduce_scatter(self, x: Array) -> Array:
        """Sum every rank's `x`, and return only this rank's chunk of the sum. `x` stays as it is.

        The sum is flattened, and cut into `size` chunks as `numpy.array_split` would cut it.
        """
        with collective(self, "reduce_scatter", x, ring=True) as comm:
            total = self._copy_of(x).reshape(-1)
            native.reduce_scatter(comm, total)
        return Chunks(total, self.size)[self.rank]

    def barrier(self) -> None:
        """Wait until every worker has called this."""
        with collective(self, "barrier", NOTHING, ring=True) as comm:
            native.barrier(comm)

    def __copy__(self) -> Self:
        """Every collective makes a copy, and the `copy` module's general way is five times slower."""
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _channel_for(self, name: str, x: Array, details: str) -> Self:
        channel = self.__copy__()
        channel._group = self._group.for_collectives
        arguments = "" if x is NOTHING else f"{x.size} {_dtype_name(x.dtype)} values{details}"
        channel._collective = f"{name}({arguments})"
        if self._key:
            channel._collective += f" for key {self._key}{self._terms}"
        return channel

    def _find_algorithm(self, algorithm: str | Algorithm, x: Array) -> tuple[str, Algorithm]:
        """Its name, on which all ranks must agree, and its function."""
        if callable(algorithm):
            return getattr(algorithm, "__name__", type(algorithm).__name__), algorithm
        if algorithm == "auto" and self._endpoint.hops_are_slow and suits_all_pairs(x.nbytes, self.size):
            return algorithm, all_pairs_allreduce
        if algorithm == "auto":
            return algorithm, ring_allreduce if self._endpoint.bulk else choose_algorithm(self, x)
        check_choice("algorithm", algorithm, ["auto", *ALGORITHMS])
        return algorithm, ALGORITHMS[algorithm]

    def _try_native_allreduce(self, x: Array) -> bool:
        """Sum by NCCL, by MPI, in shared memory or in bulk. False if the run has none of them that suits."""
        if library := native.library_or_bulk(self, x):
            library.allreduce(x)
            return True
        barrier = partial(collectives.dissemination_barrier, self)
        return self._endpoint.native_allreduce(x, self._group, self._collective, barrier)

    def _root_argument(self, root: int) -> str:
        """Check `root`, and return it as it appears in the description of a call."""
        if not 0 <= root < self.size:
            raise ValueError(f"root={root} is no rank; the workers are 0 to {self.size - 1}.")
        return f", root={root}"

    def _rows(self, x: Array) -> Chunks:
        """Flat views of `x`, one for each rank."""
        return Chunks(x.reshape(-1), self.size)


def about(comm: Comm, key: str, terms: str = "") -> Comm:
    """The same group, with collectives that are labelled `key` on the timeline and in errors.

    Ranks whose calls differ in the `key`, or in the text of any further `terms`, get an error.
    """
    view = copy.copy(comm)
    view._key = key
    view._terms = terms
    return view


class collective:
    """Time a collective, and give a channel whose every message says which call it belongs to.

    That is how ranks in different calls get an error instead of a hang. But they might all start by
    waiting, and never see such a message. So each first sends an empty one to its right neighbour, unless
    its algorithm starts by sending round the `ring` anyway. A simulation compares the calls itself, so
    there a collective that `is_native` sends nothing.

    It is a class, as a generator under `contextmanager` would add a tenth to a small allreduce.
    """

    def __init__(
        self, comm: Comm, name: str, x: Array, details: str = "", ring: bool = False, is_native: bool = False
    ):
        check_array(x)
        self._channel = comm._channel_for(name, x, details)
        self._work = Work(comm._context.timeline, name, None, x.nbytes, comm._key, -1)
        self._greets = not (ring or (is_native and comm._endpoint.bulk)) and comm.size > 1

    def __enter__(self) -> Comm:
        channel = self._channel
        self._work.__enter__()
        try:
            if bulk := channel._endpoint.bulk:
                bulk.compare(channel._group, channel._collective)
            if self._greets:
                channel.isend(NOTHING, (channel.rank + 1) % channel.size)
                channel.recv(NOTHING, (channel.rank - 1) % channel.size)
        except BaseException as error:
            self._work.__exit__(type(error))
            raise
        return channel

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._work.__exit__(error_type)


_dtype_name = cache(str)  # NumPy takes microseconds to name a dtype


class _flat:
    """`x` flat and contiguous: itself if it can be, else a copy that is written back afterwards."""

    def __init__(self, x: Array, write_back: bool = True):
        is_view = is_contiguous(x)
        self._flat = x.reshape(-1) if is_view else x.flatten()
        self._target = x if write_back and not is_view else None

    def __enter__(self) -> Array:
        return self._flat

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._target is not None and error_type is None:
            self._target[...] = self._flat.reshape(self._target.shape)
