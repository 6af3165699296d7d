"""A worker's side of the parameter server.

Requests go out at once, from whoever makes them. Replies can come back in any order, so a lane beside
the caller takes them in as they come and puts each where its request said.
"""

import itertools
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.comm.channel import NOTHING, probe_to_read
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.compression.codec import Codec
from labkit.device import Array, Cost, Shape, namespace
from labkit.kvstore.placement import Place, place, shapes_between
from labkit.kvstore.server import requests_of
from labkit.kvstore.store import Options, Outcome, Store
from labkit.kvstore.update import Update
from labkit.optimizer import State


@dataclass
class _Key:
    dtype: np.dtype[Any]
    places: list[Place]
    codecs: list[Codec | None]  # one a shard
    latest: "tuple[Request, float] | None" = None  # the last request, and its priority


@dataclass
class Request:
    """The handle of an exchange. It is complete when every shard has answered."""

    receipts: deque[Handle]  # the store's: each takes in one reply, to whichever request
    lent: list[Handle] = field(default_factory=list)  # pushes that get no reply
    unanswered: set[int] = field(default_factory=set)
    replies: list[dict[str, Any]] = field(default_factory=list)

    @property
    def done(self) -> bool:
        return not self.unanswered and all(handle.done for handle in self.lent)

    def wait(self) -> Outcome:
        wait_all(self.lent)
        while self.unanswered:
            for receipt in self.receipts.copy():
                if self.unanswered:
                    receipt.wait()
        for reply in self.replies:
            if "error" in reply:
                raise LookupError(reply["error"])
        return Outcome(
            staleness=max((reply.get("staleness", 0) for reply in self.replies), default=0),
            overflowed=any(reply.get("overflowed") for reply in self.replies),
        )


class ServerStore(Store):
    """`max_lag` is how many steps a worker may be ahead of the slowest when it pulls.

    With None the store is synchronous: servers sum a round of pushes, one from each of the `pushers`.
    With a number they apply each push on arrival, and infinity makes that fully asynchronous.
    """

    def __init__(self, comm: Comm, options: Options, max_lag: float | None):
        super().__init__(comm)
        self.in_step = self.identical = max_lag is None
        self.pushed: Counter[str] = Counter()
        self._options = options
        self._max_lag = max_lag
        self._requests = requests_of(comm)
        self._replies = comm.group(range(comm.size), f"replies of {self.tag}")
        self._keys: dict[str, _Key] = {}
        self._numbers = itertools.count()
        self._expected: dict[int, tuple[Request, Array | None, str, int]] = {}
        self._receipts: deque[Handle] = deque()
        self._closed = False

    def init(self, key: str, value: Array, shapes: Sequence[Shape], barrier: bool = True) -> None:
        places = place(key, value.size, len(self.comm.servers), self._options.placement, self._options.sliced)
        entry = self._keys[key] = _Key(value.dtype, places, [])
        request = Request(self._receipts)
        for shard in places:
            pieces = shapes_between(shapes, shard.start, shard.stop) if self.compressor else []
            entry.codecs.append(Codec(self.comm, self.compressor, pieces, {}) if self.compressor else None)
            meta: dict[str, Any] = {"whole": f"{value.size} {value.dtype} values"}
            if self.comm.rank == 0:
                meta |= {"pushers": self.pushers, "max_lag": self._max_lag, "shapes": pieces}
                meta |= {"servers": sorted({shard.server for shard in places})}
                meta |= {"compression": self.compressor and self.compressor._to_meta()}
                self._ask(request, "init", key, shard, value[shard.start : shard.stop], meta)
            elif barrier:  # the server answers once rank 0's value is there
                self._ask(request, "await", key, shard, NOTHING, meta)
        request.wait()

    def exchange(
        self, key: str, grads: Array | None, out: Array | None, update: Update, priority: float = 0
    ) -> Handle:
        self.pushed[key] += grads is not None
        return self.request(key, grads, out, update, priority, after=self.pushed[key])

    def request(
        self, key: str, grads: Array | None, out: Array | None, update: Update, priority: float, after: int
    ) -> Request:
        """Send an exchange to the key's shards. They answer a pull only `after` so many of our pushes."""
        entry, request = self._keys[key], Request(self._receipts)
        if entry.latest and (entry.latest[0].unanswered or entry.latest[0].lent):
            priority = min(priority, entry.latest[1])  # never overtake an earlier request for the same key
        entry.latest = request, priority
        meta = {"update": grads is not None and update.to_meta(), "pull": out is not None, "after": after}
        # A synchronous push needs no reply: whoever pulls next waits for its round.
        answered = out is not None or not self.in_step
        for shard, codec in zip(entry.places, entry.codecs, strict=True):
            part = slice(shard.start, shard.stop)
            payload = NOTHING if grads is None else grads[part]
            if codec and grads is not None:
                with self.comm.work("copy", Cost(kernels=1, bytes=4 * payload.nbytes), key=key):
                    payload = codec.pack(payload)
            into = None if out is None else out[part]
            self._ask(request, "exchange", key, shard, payload, meta, into, answered, priority, update.step)
        return request

    def flush(self) -> None:
        wait_all(self._receipts.copy())

    def agree(self, values: dict[str, Array]) -> None:
        if not self.identical:
            self.close()
            self.comm.barrier()
            for handle in [self.exchange(key, None, value, Update()) for key, value in values.items()]:
                handle.wait()

    def optimizer_state(self, key: str) -> State:
        """It includes this worker's earlier pushes. Only the caller's own copy is fetched."""
        entry, state = self._keys[key], State()
        for shard in entry.places:
            meta = {"after": self.pushed[key]}
            listing = self._ask_and_wait("state", key, shard, NOTHING, meta)
            state["t"] = listing["t"]
            for slot, dtype in listing["slots"].items():
                whole = state.setdefault(slot, np.empty(entry.places[-1].stop, dtype))
                self._ask_and_wait(
                    "state", key, shard, NOTHING, meta | {"slot": slot}, whole[shard.start : shard.stop]
                )
        return state

    def restore_optimizer_state(self, key: str, state: State) -> None:
        for shard in self._keys[key].places if self.comm.rank == 0 else ():
            self._ask_and_wait("restore", key, shard, NOTHING, {"t": state.get("t", 0)})
            for slot in state.keys() - {"t"}:
                self._ask_and_wait(
                    "restore", key, shard, state[slot][shard.start : shard.stop], {"slot": slot}
                )

    def own_state(self, key: str) -> tuple[Array | None, dict[str, Any]]:
        states = [codec.state for codec in self._keys[key].codecs if codec]
        residuals = [state["residual"] for state in states if "residual" in state]
        rest = {"tensors": [state.get("tensors", {}) for state in states]}
        return namespace(residuals[0]).concatenate(residuals) if residuals else None, rest

    def restore_own_state(self, key: str, residual: Array | None, rest: dict[str, Any]) -> None:
        entry = self._keys[key]
        for number, (shard, codec) in enumerate(zip(entry.places, entry.codecs, strict=True)):
            if codec and residual is not None:
                codec.state["residual"] = residual[shard.start : shard.stop].copy()
            if codec and rest:
                codec.state["tensors"] = rest["tensors"][number]

    def close(self) -> None:
        """Tell the servers that this worker will push no more, so that it holds nobody back."""
        if not self._closed:
            self._closed = True
            for server in self.comm.servers:
                self._requests.isend(NOTHING, server, {"do": "close", "store": self.tag}, -math.inf)
        self.flush()

    def _ask_and_wait(
        self,
        verb: str,
        key: str,
        shard: Place,
        payload: Array,
        meta: dict[str, Any],
        into: Array | None = None,
    ) -> dict[str, Any]:
        request = Request(self._receipts)
        self._ask(request, verb, key, shard, payload, meta, into, priority=-math.inf)
        request.wait()
        return request.replies[0]

    def _ask(
        self,
        request: Request,
        verb: str,
        key: str,
        shard: Place,
        payload: Array,
        meta: dict[str, Any],
        into: Array | None = None,
        answered: bool = True,
        priority: float = 0,
        step: int = -1,
    ) -> None:
        number = next(self._numbers) if answered else None
        if number is not None:
            request.unanswered.add(number)
            self._expected[number] = request, into, key, step
            while self._receipts and self._receipts[0].done:
                self._receipts.popleft()
            self._receipts.append(self._replies.spawn(self._take_reply))
        where = {"store": self.tag, "key": key, "start": shard.start}
        meta = meta | where | {"do": verb, "reply": number, "priority": priority}
        lent = self._requests.isend(payload, self.comm.servers[shard.server], meta, priority)
        if not answered:
            request.lent.append(lent)

    def _take_reply(self) -> None:
        message = probe_to_read(self._replies) if len(self.comm.servers) == 1 else self._replies.probe()
        request, into, key, step = self._expected.pop(message.meta["reply"])
        if into is None or "error" in message.meta:
            message.read()
        else:
            message.traced("pull", step, key).read(into)
        request.replies.append(message.meta)
        request.unanswered.remove(message.meta["reply"])
