"""What a runtime supplies to each rank. Everything else in the textbook is written on these few calls."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import DTypeLike

from labkit.config.straggler import Straggler
from labkit.device import Array, Cost, Shape
from labkit.record.events import Recorder
from labkit.record.tables import SpanRow


class Handle(Protocol):
    """Something that has been started and will complete."""

    @property
    def done(self) -> bool: ...

    def wait(self) -> Any:
        """Block until it completes, and return its result."""


@dataclass
class Relayed:
    """The handle of what a lane has yet to start. The lane's function returns that handle, or None."""

    starting: Handle
    otherwise: Any = None  # the result if it returns None

    @property
    def done(self) -> bool:
        return self.starting.done and (self.starting.wait() is None or self.starting.wait().done)

    def wait(self) -> Any:
        started = self.starting.wait()
        return started.wait() if started else self.otherwise


@dataclass(slots=True)
class Parcel:
    """A message that has arrived. `data` may be the sender's own memory, until `release` is called."""

    source: int
    header: bytes
    data: Array
    release: Callable[[], None]
    wire: tuple[float, float] | None  # when it travelled; None if reading `data` is what moves it
    pour: Callable[[Array, bool], None] | None = (
        None  # if set, `data` is only an outline: this reads or adds it
    )


class Library(Protocol):
    """Someone else's collectives, for one call by one group. Each does what its namesake in `native` does."""

    def allreduce(self, x: Array) -> None: ...
    def reduce_scatter(self, x: Array) -> None: ...
    def allgather(self, chunks: Sequence[Array]) -> None: ...
    def reduce(self, x: Array, root: int) -> None: ...
    def broadcast(self, x: Array, root: int) -> None: ...

    def exchange(self, sends: Mapping[int, Array], receives: Mapping[int, Array]) -> None:
        """Send and receive all of these at once. They are listed by the other end's rank."""


class Span(NamedTuple):
    lane: str
    step: int
    phase: str
    nbytes: int
    key: str
    peer: int


class Endpoint(ABC):
    """One rank's link to all others. Workers have the addresses below `workers`; servers follow."""

    def __init__(self, address: int, workers: int, hosts: Sequence[int], recorder: Recorder):
        self.address = address
        self.workers = workers
        self.hosts = tuple(hosts)  # by address
        self.recorder = recorder
        self.role, self.rank = role_and_rank(address, workers)
        self.changes: deque[dict[str, Any]] = deque()  # the runtime appends what the user asks for
        self.slowdowns: dict[str, tuple[float, float]] = {}  # phase -> (delay, factor)
        self.delayed: dict[tuple[str, int], int] = {}  # (phase, peer) -> the last step that was delayed
        self.resources: list[Any] = []  # what this rank has opened, to be closed when it returns

    def slow_down(self, stragglers: Sequence[Straggler]) -> None:
        """Adopt those of `stragglers` that name this rank, in place of any earlier ones."""
        has_servers = len(self.hosts) > self.workers
        slowdowns: dict[str, tuple[float, float]] = {}
        for straggler in stragglers:
            role = "server" if straggler.phase == "update" and has_servers else "worker"
            if (role, straggler.rank) == (self.role, self.rank):
                delay, factor = slowdowns.get(straggler.phase, (0.0, 1.0))
                slowdowns[straggler.phase] = delay + straggler.delay, factor * straggler.factor
        self.slowdowns = slowdowns

    on_greenlet = False  # then any wait may switch to another rank

    def placeholder(self, size: int, dtype: DTypeLike) -> Array:
        """An array whose values will never be read. It takes memory only where its bytes really move."""
        return self.empty((size,), dtype)

    def mark(self) -> Any:
        """This moment, for `record_span`. On a GPU it is an event, whose time is known only later."""
        return self.time()

    def record_span(self, span: Span, start: Any, end: Any) -> None:
        if end > start:
            self.recorder.add(SpanRow(self.role, self.rank, *span[:3], start, end, *span[3:]))

    def synchronize(self) -> None:  # noqa: B027 (only a GPU has anything to wait for)
        """Wait for the work that has been launched."""

    def to_device(self, data: Array) -> Array:
        """A received payload, on the GPU."""
        raise TypeError('Arrays on a GPU need a run with device="gpu".')

    def library(self, addresses: Sequence[int], space: str, vote: Callable[[bool], bool]) -> Library | None:
        """What can join these ranks' GPUs, if anything. `vote` says whether all of them say yes."""
        return None

    def native_allreduce(
        self, x: Array, addresses: Sequence[int], space: str, call: str, meet: Callable[[], None]
    ) -> bool:
        """Sum flat `x`, on the host, with the transport's own collective, if there is one for it.

        `meet` is a barrier of our own, which raises unless all ranks are making the same `call`. A library
        checks nothing and cannot time out, so it comes first.
        """
        return False

    @abstractmethod
    def empty(self, shape: Shape, dtype: DTypeLike, host: bool = False) -> Array:
        """Memory that `post` can move without an extra copy: on this rank's device, or on its `host`."""

    @abstractmethod
    def post(self, x: Array, to: int, space: str, header: bytes, priority: float) -> Handle:
        """Lend contiguous `x` until the handle completes, which may be only once it is released."""

    @abstractmethod
    def take(self, space: str, source: int | None, at_once: bool = False) -> Parcel:
        """Wait for the next parcel in `space` from `source`, or from anyone.

        A caller that will read it `at_once` may get it while it is still arriving.
        """

    @abstractmethod
    def spawn(self, lane: str, function: Callable[[], Any]) -> Handle:
        """Run `function` after the lane's earlier ones, beside the caller. If it raises, the run fails."""

    @abstractmethod
    def time(self) -> float:
        """Seconds since the run began, on a clock that all ranks share."""

    @abstractmethod
    def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    def duration(self, cost: Cost) -> float:
        """The least time that work of this cost takes here."""


def role_and_rank(address: int, workers: int) -> tuple[str, int]:
    return ("worker", address) if address < workers else ("server", address - workers)


def name_of(address: int, workers: int) -> str:
    """How errors speak of a rank."""
    return f"rank {address}" if address < workers else f"server {address - workers}"
