"""The point-to-point half of `Comm`: ranks, messages, lanes and the clock."""

import operator
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Self

import msgpack
import numpy as np
from numpy.typing import DTypeLike

from labkit.comm.addresses import name_of
from labkit.comm.context import RankContext
from labkit.comm.endpoint import Handle
from labkit.comm.group import Group
from labkit.comm.message import Message
from labkit.comm.work import Work, current_lane, enter_lane
from labkit.cost import Cost
from labkit.device import Array, Phantom, Shape, has_values, is_contiguous, on_gpu

NOTHING = np.empty(0, "uint8")  # the payload of a message that is all `meta`
NUMERIC_KINDS = "biufc"  # NumPy's letters for booleans, integers, unsigned ones, floats and complex numbers
_META_LIMIT = 1 << 20  # bytes
_HOST_ARRAYS = (np.ndarray, Phantom)


class Channel:
    """One rank's view of a group. Its workers are ranks 0 to `size` - 1, and the servers come after."""

    def __init__(self, context: RankContext, group: Group | None = None):
        if group is None:
            addresses = range(len(context.endpoint.hosts))
            group = Group(workers=addresses[: context.workers], servers=addresses[context.workers :])
        self._context = context
        self._endpoint = context.endpoint
        self._group = group
        self._collective = ""  # within a collective, the call that every rank must be making

        self.size = len(group.workers)
        """How many workers there are in this group. Servers are not counted."""

        self.rank = group.rank_of(context.address)
        """The caller's own number in this group. The workers' ranks go from 0 to `size` - 1."""

        self.servers = tuple(range(self.size, len(group.addresses)))
        """The ranks of the parameter servers, which come after those of the workers."""

    @cached_property
    def hosts(self) -> tuple[int, ...]:
        """A number for each worker's host, by rank. Workers with the same number share a machine."""
        return tuple(self._endpoint.hosts[address] for address in self._group.workers)

    def group(self, ranks: Iterable[int], tag: str = "") -> Self:
        """Return a `Comm` for only these workers, who are numbered from 0 in this order.

        Its messages never mix with those of another group. Two groups of the same workers need different
        `tag`s. Only its members may make a group, and making one sends nothing.
        """
        ranks = [operator.index(rank) for rank in ranks]
        subgroup = self._group.subgroup(ranks, tag)
        if self._context.address not in subgroup.addresses:
            raise ValueError(f"Rank {self.rank} is not in the group {ranks}; only members may make it.")
        channel = type(self)(self._context, subgroup)
        channel._collective = self._collective
        return channel

    def empty(self, shape: int | Shape, dtype: DTypeLike = "float32") -> Array:
        """Return an uninitialised array that can be sent without an extra copy.

        You can send ordinary arrays too.
        """
        lengths = tuple(operator.index(length) for length in _as_shape(shape))
        if np.dtype(dtype).kind not in NUMERIC_KINDS or any(length < 0 for length in lengths):
            raise ValueError(f"empty takes a shape and a numeric dtype; got {shape} and {dtype}.")
        return self._endpoint.empty(lengths, dtype)

    def empty_like(self, x: Array, shape: int | Shape | None = None, dtype: DTypeLike | None = None) -> Array:
        """Like `empty`, but the array takes its place, and by default its shape and dtype, from `x`.

        So it is on the GPU if `x` is. If `x` belongs to a `Profile`, it takes no memory at all.
        """
        shape = x.shape if shape is None else _as_shape(shape)
        dtype = x.dtype if dtype is None else dtype
        if not has_values(x):
            return Phantom(shape, dtype)
        return self._endpoint.empty(shape, dtype, host=not on_gpu(x))

    def isend(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> Handle:
        """Start sending `x` to the rank `to` without copying it, and return a handle.

        Leave `x` unchanged until the handle's `wait()` returns, which may be only once the receiver has read
        it. Messages to one rank arrive in order, except that one with a higher `priority` overtakes those
        that have not yet left. `meta` is a little plain data that goes along: numbers, strings, lists and
        dicts.
        """
        check_array(x)
        header = msgpack.packb((self._collective, meta), default=_plain_number)
        if len(header) > _META_LIMIT:
            raise ValueError(f"meta takes {len(header)} bytes; send more than {_META_LIMIT} as an array.")
        contiguous = x if is_contiguous(x) else x.copy()
        address = self._group.address_of(to)
        return self._endpoint.post(contiguous.reshape(-1), address, self._group.space, header, priority)

    def send(self, x: Array, to: int, meta: Any = None, priority: float = 0) -> None:
        """Send a copy of `x` to the rank `to`. This never waits, and you may overwrite `x` at once.

        `meta` and `priority` are as for `isend`.
        """
        self.isend(self._copy_of(x), to, meta, priority)

    def probe(self, source: int | None = None) -> Message:
        """Wait for the next message from the rank `source`, or from anyone, and return it unread.

        The message has the attributes `source`, `meta`, `size` and `dtype`. Its method `read(out, add=False)`
        copies its values into `out`, or adds them there.
        """
        return self._next_message(source, at_once=False)

    def recv(self, out: Array, source: int, add: bool = False) -> Any:
        """Wait for the next message from the rank `source`, copy it into `out`, and return its `meta`.

        With `add=True`, its values are added to those in `out`.
        """
        check_array(out)
        # Outside a collective, the wait for a payload that is still arriving would fall in no span.
        message = self._next_message(source, at_once=bool(self._collective))
        message.read(out, add)
        return message.meta

    def spawn(self, function: Callable[[], Any]) -> Handle:
        """Run `function()` in the background, and return a handle.

        The functions that one group spawns run one after another, in order.
        """
        return self._context.lanes.spawn(self._group.space, self._for_lane(function))

    def work(
        self, phase: str, cost: Cost | float | None = None, *, nbytes: int = 0, key: str = "", peer: int = -1
    ) -> Work:
        """Return a context manager that shows its block on the timeline, as a span named `phase`.

        The span lasts at least `cost` seconds. On the virtual clock, that is the only way to make your own
        computing take time. `nbytes`, `key` and `peer` are recorded with the span.
        """
        if cost is not None and not isinstance(cost, Cost):
            cost = Cost(seconds=float(cost))
        return Work(self._context.timeline, str(phase), cost, int(nbytes), str(key), int(peer))

    def time(self) -> float:
        """Return the seconds since the run began. All ranks share this clock, be it real or virtual."""
        return self._context.clock.time()

    def control(self) -> list[dict[str, Any]]:
        """Return the changes that `Run.set` has asked for since the last call, for a training loop."""
        changes = self._context.changes
        return [changes.popleft() for _ in range(len(changes))]

    def log(self, name: str, value: float) -> None:
        """Add a number to the table `run.metrics`, under this `name`."""
        self._context.log(str(name), float(value))

    def _for_lane(self, function: Callable[[], Any]) -> Callable[[], Any]:
        step = current_lane().step

        def on_lane() -> Any:
            enter_lane("comm", step, self._context.recorder)
            return function()

        return on_lane

    def _next_message(self, source: int | None, at_once: bool) -> Message:
        address = None if source is None else self._group.address_of(source)
        if self._collective or not self._waiting_is_lost_time():
            raw = self._endpoint.take(self._group.space, address, at_once)
        else:
            with self.work("wait"):
                raw = self._endpoint.take(self._group.space, address, at_once)
        their_collective, meta = msgpack.unpackb(raw.header, strict_map_key=False)
        if their_collective != self._collective:
            us = name_of(self._context.address, self._context.workers)
            them = name_of(raw.source, self._context.workers)
            raise ValueError(f"{us} called {self._collective}, but {them} called {their_collective}")
        rank = self._group.rank_of(raw.source) if source is None else source
        return Message(self._context, raw, rank, meta)

    def _waiting_is_lost_time(self) -> bool:
        """Servers and side lanes that wait are only idle, and a wait within other work is part of that."""
        if self.rank >= self.size:
            return False
        lane = current_lane()
        return lane.name == "main" and lane.work is None

    def _copy_of(self, x: Array) -> Array:
        check_array(x)
        copy = self.empty_like(x)
        copy[...] = x
        return copy


def context_of(comm: Channel) -> RankContext:
    """What lies beneath a `Comm`. It is for the rest of labkit; users have no need of it."""
    return comm._context


def group_of(comm: Channel) -> Group:
    return comm._group


def call_on_lane(comm: Channel, function: Callable[[], Any]) -> Any:
    """`comm.spawn(function).wait()`, but quicker. Nobody else may use the group's lane meanwhile."""
    return comm._context.lanes.call(comm._group.space, comm._for_lane(function))


def others_running(comm: Channel) -> list[int]:
    """The ranks after the first, less any for which another stands in."""
    group = comm._group
    ranks = {address: rank for rank, address in enumerate(group.workers)}
    return [ranks[address] for address in comm._endpoint.running(group.workers)[1:]]


def probe_to_read(comm: Channel) -> Message:
    """`probe`, by a caller that will read the message at once, and so may get it while it still arrives."""
    return comm._next_message(None, at_once=True)


def check_array(x: Array) -> None:
    if not (isinstance(x, _HOST_ARRAYS) or on_gpu(x)):
        raise TypeError(f"Expected an array, not {type(x).__name__}; wrap it with numpy.array(...).")
    if x.dtype.kind not in NUMERIC_KINDS:
        raise TypeError(f"Only arrays of numbers can be sent, not of {x.dtype}.")


def _as_shape(shape: int | Shape) -> Shape:
    return tuple(shape) if isinstance(shape, Iterable) else (shape,)


def _plain_number(value: Any) -> Any:
    if isinstance(value, np.integer | np.floating | np.bool_):
        return value.item()
    raise TypeError(f"meta holds numbers, strings, lists and dicts, not {type(value).__name__}.")
