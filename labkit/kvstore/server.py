"""The parameter server: one loop that serves every store and every policy."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from labkit.comm.channel import NOTHING, context_of
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm
from labkit.comm.message import Message
from labkit.comm.work import current_lane
from labkit.compression.codec import Codec
from labkit.compression.compressors import Compressor, compressor_from_meta
from labkit.config.straggler import Straggler
from labkit.device import Array, Cost, Sum
from labkit.kvstore.shard import Shard
from labkit.kvstore.update import Update, master_of, state_bytes
from labkit.record.tables import UpdateRow

_Name = tuple[str, str, int]  # of a shard: its store, its key and its offset


def requests_of(comm: Comm) -> Comm:
    return comm.group(range(comm.size), "requests")


def leave(comm: Comm) -> None:
    """A worker's last act. The servers return once all workers have left."""
    for store in context_of(comm).resources:
        store.close()
    for server in comm.servers:
        requests_of(comm).isend(NOTHING, server, {"do": "leave"}, -math.inf)


def serve(comm: Comm, compressor: Compressor | None = None) -> None:
    """Answer requests until every worker has left. `compressor` is the user's own, if there is one."""
    server, requests = _Server(comm, compressor), requests_of(comm)
    while len(server.left) < comm.size:
        message = requests.probe()
        for change in comm.control():
            if "stragglers" in change.get("settings", ()):
                context_of(comm).slow_down([Straggler(**each) for each in change["settings"]["stragglers"]])
        server.handle(message)
    comm.log("optimizer_bytes", sum(state_bytes(shard.state) for shard in server.shards.values()))


class _Server:
    def __init__(self, comm: Comm, compressor: Compressor | None):
        self.shards: dict[_Name, Shard] = {}
        self.left: set[int] = set()
        self._comm = comm
        self._compressor = compressor
        self._closed: defaultdict[str, set[int]] = defaultdict(set)  # by store: ranks that will push no more
        self._early: defaultdict[tuple[str, str], list[Message]] = defaultdict(list)  # waiting for an init
        self._wholes: dict[tuple[str, str], str] = {}
        self._replies: dict[str, Comm] = {}
        self._peers = comm.group(range(comm.size), "servers")

    def handle(self, message: Message) -> None:
        meta, verb = message.meta, message.meta["do"]
        if verb in ("close", "leave"):
            (self.left if verb == "leave" else self._closed[meta["store"]]).add(message.source)
            for (store, _, _), shard in self.shards.items():
                self._answer_readers(shard, store)
        elif verb == "init":
            self._init(message)
        elif verb == "await":
            self._await_init(message)
        elif (found := self.shards.get(_name(meta))) is None:
            self._refuse_unknown(message)
        elif verb == "restore":
            self._restore(found, message)
        else:
            self._exchange(found, message)

    def _exchange(self, shard: Shard, message: Message) -> None:
        meta = message.meta
        if meta.get("update"):
            shard.queued.setdefault(message.source, deque()).append(message)
        if meta["reply"] is not None:
            shard.readers.append(message)
        for pushes in shard.due():
            self._update(shard, pushes)
        self._answer_readers(shard, meta["store"])

    def _update(self, shard: Shard, pushes: list[Message]) -> None:
        comm, update = self._comm, Update.from_meta(pushes[0].meta["update"])
        for push in pushes[1:]:
            if (theirs := Update.from_meta(push.meta["update"]).optimizer) != update.optimizer:
                raise ValueError(
                    f"for key {shard.key}, the optimizer of rank {pushes[0].source} is {update.optimizer}, "
                    f"but that of rank {push.source} is {theirs}; every worker must set the same"
                )
        current_lane().step = update.step
        wait_all(shard.lent)  # earlier replies may still be reading the value
        shard.lent.clear()
        weights = master_of(shard.value, shard.state) if update.keeps_master(shard.value) else shard.value
        rank = -1 if shard.synchronous else pushes[0].source
        version, pulled = shard.pulled.get(rank, (shard.version, None))
        summing = Cost(bytes=3 * weights.nbytes * len(pushes))  # each term reads two arrays and writes one
        with comm.work(
            "update", summing + update.cost(weights), nbytes=weights.nbytes, key=shard.key, peer=rank
        ):
            over_shards = partial(self._sum_over_servers, shard) if update.clip_norm else float
            with self._sum(shard, pushes, update, weights) as total:
                applied = update.apply(weights, total, shard.state, over_shards, pulled)
            if weights is not shard.value:
                shard.value[...] = weights
        shard.outcomes[rank] = {"staleness": shard.version - version, "overflowed": not applied}
        if not shard.synchronous:  # the order of updates is all that makes one such run differ from another
            where = (comm.rank - comm.size, shard.key, shard.start, weights.size, shard.version)
            row = (*where, rank, update.step, shard.version - version, comm.time())
            context_of(comm).recorder.add(UpdateRow(*row))
        shard.version += 1

    @contextmanager
    def _sum(self, shard: Shard, pushes: list[Message], update: Update, weights: Array) -> Iterator[Array]:
        """In rank order. Pushes may lie in the workers' own memory, and are read from there just once."""
        with ExitStack() as borrowed:
            terms = [borrowed.enter_context(push.traced("push", update.step, shard.key)) for push in pushes]
            if update.optimizer and not (shard.codec or update.needs_norm):
                yield Sum(terms, weights.dtype)
                return
            total = shard.room_for_sum(weights) if update.optimizer else weights
            if shard.codec:
                for number, term in enumerate(terms):
                    shard.codec.unpack(term, total, add=number > 0)
            else:
                Sum(terms, total.dtype).write(total)
        yield total

    def _sum_over_servers(self, shard: Shard, mine: float) -> float:
        """Clipping needs the whole key's norm. Training then has one key, so rounds close together."""
        peers, total = [self._peers.servers[server] for server in shard.servers], np.zeros(1)
        for peer in peers:
            self._peers.send(np.array([mine]), peer)
        for peer in peers:
            self._peers.recv(total, peer, add=True)
        return float(total[0])

    def _answer_readers(self, shard: Shard, store: str) -> None:
        finished = self._closed[store] | self.left
        if (rank := shard.deserter(finished)) is not None:
            raise RuntimeError(
                f"rank {rank} finished after {shard.applied[rank]} pushes of key {shard.key}, but rank "
                f"{min(shard.queued)} has pushed again; in a synchronous store all must push equally often"
            )
        waiting = []
        for reader in shard.readers:
            receipt = reader.meta.get("pull") is False  # for an asynchronous push; it was applied on arrival
            if receipt or shard.may_read(reader.meta["after"], finished):
                self._answer(shard, reader)
            else:
                waiting.append(reader)
        shard.readers = waiting

    def _answer(self, shard: Shard, reader: Message) -> None:
        meta, outcome = reader.meta, shard.outcomes.get(-1 if shard.synchronous else reader.source, {})
        if meta["do"] == "state":
            slots = {slot: str(array.dtype) for slot, array in shard.state.items() if slot != "t"}
            array = shard.state[meta["slot"]].copy() if "slot" in meta else NOTHING
            self._reply(reader, array, slots=slots, t=shard.state.get("t", 0))
        elif not meta["pull"]:
            self._reply(reader, NOTHING, **outcome)
        elif shard.synchronous:
            shard.lent.append(self._reply(reader, shard.value, **outcome))
        else:  # from a snapshot, so that the next update need not wait for this worker to read it
            with self._comm.work(
                "copy", Cost(bytes=2 * shard.value.nbytes), key=shard.key, peer=reader.source
            ):
                snapshot = self._comm.empty_like(shard.value)
                snapshot[...] = shard.value
            shard.pulled[reader.source] = shard.version, snapshot
            self._reply(reader, snapshot, **outcome)

    def _init(self, message: Message) -> None:
        meta = message.meta
        with message as first:
            value = self._comm.empty_like(first)
            value[...] = first
        codec = None
        if meta["compression"]:
            compressor = compressor_from_meta(meta["compression"], self._compressor)
            codec = Codec(self._comm, compressor, [tuple(shape) for shape in meta["shapes"]], {})
        settings = (meta["pushers"], meta["servers"], meta["max_lag"], codec)
        self.shards[_name(meta)] = Shard(meta["key"], meta["start"], value, *settings)
        self._wholes[meta["store"], meta["key"]] = meta["whole"]
        self._reply(message, NOTHING)
        for early in self._early.pop((meta["store"], meta["key"]), []):
            self._await_init(early)

    def _await_init(self, message: Message) -> None:
        meta = message.meta
        key = meta["store"], meta["key"]
        if (whole := self._wholes.get(key, meta["whole"])) != meta["whole"]:
            raise ValueError(
                f"key {meta['key']} has {whole} on rank 0, but {meta['whole']} on rank {message.source}"
            )
        if _name(meta) in self.shards:
            self._reply(message, NOTHING)
        else:
            self._early[key].append(message)

    def _restore(self, shard: Shard, message: Message) -> None:
        with message as array:
            if "slot" in message.meta:
                shard.state[message.meta["slot"]] = array.copy()
            else:
                shard.state = {"t": message.meta["t"]}
        self._reply(message, NOTHING)

    def _refuse_unknown(self, message: Message) -> None:
        error = (
            f"key {message.meta['key']} is not on the server yet: rank {message.source} outran rank 0's init"
        )
        if message.meta["reply"] is None:
            raise LookupError(error)
        message.read()
        self._reply(message, NOTHING, error=error)

    def _reply(self, request: Message, payload: Array, **answer: Any) -> Any:
        meta, store = request.meta, request.meta["store"]
        if store not in self._replies:
            self._replies[store] = self._comm.group(range(self._comm.size), f"replies of {store}")
        return self._replies[store].isend(
            payload, request.source, answer | {"reply": meta["reply"]}, meta["priority"]
        )


def _name(meta: dict[str, Any]) -> _Name:
    return meta["store"], meta["key"], meta["start"]
