"""The store that runs a `Strategy`: every worker holds a whole replica, and there are no servers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from labkit.comm import native
from labkit.comm.collectives import split
from labkit.comm.comm import Comm, about, collective
from labkit.comm.endpoint import Handle
from labkit.compression.compressors import Float16
from labkit.device import Array, Shape, beside
from labkit.kvstore.store import Outcome, Store
from labkit.kvstore.strategies import Allreduce, BucketOptimizer, Strategy, Zero
from labkit.kvstore.update import Update, master_of, state_bytes
from labkit.optimizer import State


@dataclass
class _Replica:
    comm: Comm  # its collectives name the key
    value: Array
    shapes: Sequence[Shape]
    optimizer_state: State = field(default_factory=dict)
    strategy_state: dict[str, Any] = field(default_factory=dict)


class ReplicaStore(Store):
    """Everything runs in order on one lane, so collectives start in the order that the caller asks."""

    overwrites_grads = True

    def __init__(self, comm: Comm, strategy: Strategy):
        super().__init__(comm)
        self.local, self.identical = strategy.local, not strategy.local
        self._strategy = strategy
        self._replicas: dict[str, _Replica] = {}
        self._last: Handle | None = None

    def init(self, key: str, value: Array, shapes: Sequence[Shape], barrier: bool = True) -> None:
        replica = self._replicas[key] = _Replica(about(self.comm, key), value, shapes)
        self._queue(lambda: replica.comm.broadcast(value)).wait()

    def exchange(
        self, key: str, grads: Array | None, out: Array | None, update: Update, priority: float = 0
    ) -> Handle:
        replica = self._replicas[key]

        def run() -> Outcome:
            outcome = Outcome() if grads is None else self._push(replica, grads, update)
            if out is not None and out is not replica.value:
                out[...] = beside(out, replica.value)
            return outcome

        return self._queue(run)

    def _push(self, replica: _Replica, grads: Array, update: Update) -> Outcome:
        weights, compressor = replica.value, self.compressor
        if update.keeps_master(weights):  # strategies work in float32, and the built-in ones send float16
            weights, grads = master_of(weights, replica.optimizer_state), grads.astype("float32")
            if isinstance(self._strategy, Allreduce | Zero):
                compressor = compressor or Float16()
            elif update.optimizer and update.may_overflow:  # so that a strategy need not know of loss scaling
                grads *= update.optimizer.rescale_grad
                update = replace(update, optimizer=replace(update.optimizer, rescale_grad=1.0))
        comm = (
            replica.comm
            if self.local
            else about(replica.comm, replica.comm._key, f" with {update.optimizer}")
        )
        optimizer = BucketOptimizer(comm, update, replica.optimizer_state, replica.shapes, compressor)
        with np.errstate(over="ignore", invalid="ignore"):  # training looks for what these would warn of
            exchange: Callable[..., Any] = self._strategy.exchange
            returned = exchange(comm, weights, grads, optimizer, replica.strategy_state)
            if returned is not None and returned is not weights:
                raise TypeError(
                    "exchange must change the weights in place, as in weights -= ..., and not return them"
                )
            if weights is not replica.value:
                replica.value[...] = weights
        return Outcome(overflowed=optimizer._overflowed)

    def flush(self) -> None:
        if self._last:
            self._last.wait()

    def agree(self, values: dict[str, Array]) -> None:
        self.flush()
        for key, value in values.items() if self.local else ():
            mean = value.astype("float32")
            self._replicas[key].comm.allreduce(mean)
            value[...] = mean / self.comm.size

    def optimizer_state(self, key: str) -> State:
        self.flush()
        replica = self._replicas[key]
        state = dict(replica.optimizer_state)
        for slot in self._sharded(state):
            whole = self.comm.empty_like(replica.value, dtype=state[slot].dtype)
            chunks = split(whole, self.comm.size)
            # Each rank has all of a master copy, but only its own chunk in full precision.
            mine = split(state[slot], self.comm.size)[self.comm.rank] if slot == "master" else state[slot]
            chunks[self.comm.rank][...], state[slot] = mine, whole
            with collective(replica.comm, "allgather", whole, ring=True) as ring:
                native.allgather(ring, chunks)
        return state

    def restore_optimizer_state(self, key: str, state: State) -> None:
        self.flush()
        slots = [slot for slot in self._sharded(state) if slot != "master"]
        mine = {slot: split(state[slot], self.comm.size)[self.comm.rank] for slot in slots}
        state = state | mine
        replica = self._replicas[key]
        replica.optimizer_state = {
            s: x if s == "t" else beside(replica.value, x.copy()) for s, x in state.items()
        }

    def own_state(self, key: str) -> tuple[Array | None, dict[str, Any]]:
        rest = dict(self._replicas[key].strategy_state)
        return rest.pop("residual", None) if self.compressor else None, rest

    def restore_own_state(self, key: str, residual: Array | None, rest: dict[str, Any]) -> None:
        owed = {"residual": residual.copy()} if self.compressor and residual is not None else {}
        self._replicas[key].strategy_state = rest | owed

    def close(self) -> None:
        super().close()
        self.comm.log("optimizer_bytes", sum(state_bytes(r.optimizer_state) for r in self._replicas.values()))

    def _sharded(self, state: State) -> list[str]:
        return sorted(state.keys() - {"t"}) if isinstance(self._strategy, Zero) else []

    def _queue(self, function: Callable[[], Any]) -> Handle:
        self._last = self.comm.spawn(function)
        return self._last
