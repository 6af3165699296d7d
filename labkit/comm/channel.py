"""The point-to-point half of `Comm`: ranks, messages, lanes and the clock."""

import operator
import zlib
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import msgpack
import numpy as np
from numpy.typing import DTypeLike

from labkit.comm.endpoint import Endpoint, Handle, name_of
from labkit.comm.message import Message
from labkit.comm.work import Work, current_lane, enter_lane
from labkit.device import Array, Cost, Phantom, Shape, has_values, is_contiguous, on_gpu
from labkit.record.tables import MetricRow

NOTHING = np.empty(0, "uint8")  # the payload of a message that is all `meta`
_META_LIMIT = 1 << 20  # bytes


class Channel:
    """One rank's view of a group. Its workers are ranks 0 to `size` - 1, and the servers come after."""

    def __init__(self, endpoint: Endpoint, members: tuple[int, ...] | None = None, space: str = ""):
        self._endpoint = endpoint
        self._addresses = tuple(range(len(endpoint.hosts))) if members is None else members  # by rank
        self._space = space
        self._operation = ""  # within a collective, the call that every rank must be making
        self.size = len(self._addresses) - (len(endpoint.hosts) - endpoint.workers)
        self.rank = self._addresses.index(endpoint.address)
        self.servers = tuple(range(self.size, len(self._addresses)))

    @cached_property
    def hosts(self) -> tuple[int, ...]:
        """The host of each worker, as a number."""
        return tuple(self._endpoint.hosts[address] for address in self._addresses[: self.size])

    def group(self, ranks: Iterable[int], tag: str = "") -> Self:
        """These workers, numbered in this order, with messages of their own. It costs no communication."""
        ranks = [operator.index(rank) for rank in ranks]
        if len(set(ranks)) < len(ranks) or not all(0 <= rank < self.size for rank in ranks):
            raise ValueError(f"A group lists distinct ranks from 0 to {self.size - 1}; got {ranks}.")
        if self.rank < self.size and self.rank not in ranks:
            raise ValueError(f"Rank {self.rank} is not in the group {ranks}; only members may make it.")
        members = tuple(self._addresses[rank] for rank in (*ranks, *self.servers))
        group = type(self)(self._endpoint, members, f"{self._space}/{tag}#{zlib.crc32(b'%a' % ranks):x}")
        group._operation = self._operation
        return group

    def empty(self, shape: int | Shape, dtype: DTypeLike = "float32") -> Array:
        """An uninitialised array that the transport can move without an extra copy."""
        lengths = tuple(map(operator.index, shape if isinstance(shape, Iterable) else (shape,)))
        if np.dtype(dtype).kind not in "biufc" or any(length < 0 for length in lengths):
            raise ValueError(f"empty takes a shape and a numeric dtype; got {shape} and {dtype}.")
        return self._endpoint.empty(lengths, dtype)

    def empty_like(self, x: Array, shape: int | Shape | None = None, dtype: DTypeLike | None = None) -> Array:
        """Like `empty`, but wherever `x` is: on the host, on the GPU, or for a `Profile` nowhere."""
        shape = x.shape if shape is None else tuple(shape) if isinstance(shape, Iterable) else (shape,)
        dtype = x.dtype if dtype is None else dtype
        return self._endpoint.empty(shape, dtype, not on_gpu(x)) if has_values(x) else Phantom(shape, dtype)

    def isend(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> Handle:
        """Start sending `x`, which is lent: leave it unchanged until the handle completes.

        Messages to one rank arrive in order, except that a higher `priority` overtakes those not yet
        on the wire. `meta` is a little plain data: numbers, strings, lists and dicts.
        """
        check_array(x)
        header = msgpack.packb((self._operation, meta), default=_plain_number)
        if len(header) > _META_LIMIT:
            raise ValueError(f"meta takes {len(header)} bytes; send more than {_META_LIMIT} as an array.")
        flat = (x if is_contiguous(x) else x.copy()).reshape(-1)
        return self._endpoint.post(flat, self._address(to), self._space, header, priority)

    def send(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> None:
        """Send a copy of `x`. It never waits, and `x` may be overwritten at once."""
        self.isend(self._copy_of(x), to, meta, priority)

    def probe(self, source: int | None = None) -> Message:
        """Wait for the next message from `source`, or from anyone."""
        return self._probe(source, at_once=False)

    def _probe(self, source: int | None, at_once: bool) -> Message:
        address = None if source is None else self._address(source)
        # Other work accounts for its own waiting, and servers and side lanes are idle, not held up.
        if self._operation or self.rank >= self.size or (lane := current_lane()).work or lane.name != "main":
            parcel = self._endpoint.take(self._space, address, at_once)
        else:
            with self.work("wait"):
                parcel = self._endpoint.take(self._space, address, at_once)
        operation, meta = msgpack.unpackb(parcel.header, strict_map_key=False)
        if operation != self._operation:
            them, us = (name_of(a, self._endpoint.workers) for a in (parcel.source, self._endpoint.address))
            raise ValueError(f"{us} called {self._operation}, but {them} called {operation}")
        rank = self._addresses.index(parcel.source) if source is None else source
        return Message(self._endpoint, parcel, rank, meta)

    def recv(self, out: Array, source: int, add: bool = False) -> Any:
        """Wait for the next message from `source`, copy or add it into `out`, and return its `meta`."""
        check_array(out)
        # The main lane would wait for the rest of a payload outside any span.
        message = self._probe(source, at_once=bool(self._operation))
        message.read(out, add)
        return message.meta

    def spawn(self, function: Callable[[], Any]) -> Handle:
        """Run `function` beside the caller, after those that this group spawned earlier."""
        step = current_lane().step

        def on_lane() -> Any:
            enter_lane("comm", step)
            return function()

        return self._endpoint.spawn(self._space, on_lane)

    def work(
        self, phase: str, cost: Cost | float | None = None, *, nbytes: int = 0, key: str = "", peer: int = -1
    ) -> Work:
        """A context manager that puts a span on the timeline. A number as `cost` is its least seconds."""
        if cost is not None and not isinstance(cost, Cost):
            cost = Cost(seconds=float(cost))
        return Work(self._endpoint, str(phase), cost, int(nbytes), str(key), int(peer))

    def time(self) -> float:
        """Seconds since the run began, measured or virtual; the same clock on every rank."""
        return self._endpoint.time()

    def control(self) -> list[dict[str, Any]]:
        """The changes that the user has asked for since the last call."""
        changes = self._endpoint.changes
        return [changes.popleft() for _ in range(len(changes))]

    def log(self, name: str, value: float) -> None:
        """Add a number to the run's `metrics` table."""
        endpoint = self._endpoint
        row = (endpoint.role, endpoint.rank, current_lane().step, endpoint.time(), str(name), float(value))
        endpoint.recorder.add(MetricRow(*row))

    def _copy_of(self, x: Array) -> Array:
        check_array(x)
        copy = self.empty_like(x)
        copy[...] = x
        return copy

    def _address(self, rank: int) -> int:
        if not 0 <= rank < len(self._addresses):
            raise ValueError(f"There is no rank {rank}; the workers are 0 to {self.size - 1}.")
        return self._addresses[rank]


def endpoint_of(comm: Channel) -> Endpoint:
    """What lies beneath a `Comm`, for the rest of this package; users have no need of it."""
    return comm._endpoint


def context_of(comm: Channel) -> Endpoint:
    """What a rank has besides its messages, for the rest of this package; users have no need of it."""
    return comm._endpoint


def probe_to_read(comm: Channel) -> Message:
    """`probe`, by a caller that will read the message at once, and so may get it while it still arrives."""
    return comm._probe(None, at_once=True)


def check_array(x: Array) -> None:
    if not (isinstance(x, np.ndarray | Phantom) or on_gpu(x)):
        raise TypeError(f"Expected an array, not {type(x).__name__}; wrap it with numpy.array(...).")
    if x.dtype.kind not in "biufc":
        raise TypeError(f"Only arrays of numbers can be sent, not of {x.dtype}.")


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"meta holds numbers, strings, lists and dicts, not {type(value).__name__}.")
