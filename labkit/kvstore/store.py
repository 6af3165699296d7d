"""The one thing that every store does: exchange a key's gradients for its new weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from labkit.comm.channel import context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.compression.compressors import Compressor
from labkit.device import Array, Shape
from labkit.kvstore.update import Update
from labkit.optimizer import State


@dataclass(frozen=True)
class Options:
    """The settings that stores read. Each takes those that apply to it."""

    placement: str = "balanced"
    sliced: bool = False
    max_lag: int = 2
    local_steps: int = 4
    algorithm: object = "auto"


@dataclass
class Outcome:
    """What the handle of an exchange gives."""

    staleness: int = 0
    overflowed: bool = False  # the sum was not finite, so some of the update was skipped


class Store(ABC):
    """Keys are strings here, and arrays are flat."""

    in_step = True  # workers wait for each other, so they must all take the same number of steps
    identical = True  # after each exchange, every worker has the very same weights
    local = False  # each worker updates a replica of its own, from its own batch
    overwrites_grads = False

    def __init__(self, comm: Comm):
        stores = context_of(comm).resources
        self.tag = f"store {len(stores)}"  # every worker opens its stores in the same order
        self.comm = comm.group(range(comm.size), self.tag)
        self.pushers = list(range(comm.size))  # the ranks whose gradients leave their host
        self.compressor: Compressor | None = None
        stores.append(self)

    @abstractmethod
    def init(self, key: str, value: Array, shapes: Sequence[Shape], barrier: bool = True) -> None:
        """Start `key` at rank 0's `value`, which is tensors of these shapes. The store may keep the array."""

    def begin(self, key: str, weights: Array, shapes: Sequence[Shape]) -> None:
        """Begin training: `init`, and then fill every worker's `weights` with rank 0's."""
        self.init(key, weights, shapes)
        self.exchange(key, None, weights, Update()).wait()

    @abstractmethod
    def exchange(
        self, key: str, grads: Array | None, out: Array | None, update: Update, priority: float = 0
    ) -> Handle:
        """Push `grads`, then pull into `out`; either may be None. Both are lent. It never blocks."""

    @abstractmethod
    def flush(self) -> None:
        """Wait for all of this worker's exchanges."""

    @abstractmethod
    def agree(self, values: dict[str, Array]) -> None:
        """End training: fill every worker's `values` with the same final weights."""

    @abstractmethod
    def optimizer_state(self, key: str) -> State:
        """Collective: a key's whole optimizer state, wherever it is held."""

    @abstractmethod
    def restore_optimizer_state(self, key: str, state: State) -> None:
        """Collective: the reverse of `optimizer_state`."""

    @abstractmethod
    def own_state(self, key: str) -> tuple[Array | None, dict[str, Any]]:
        """What only this worker holds for a key: its residual, and all else of a strategy or compressor."""

    @abstractmethod
    def restore_own_state(self, key: str, residual: Array | None, rest: dict[str, Any]) -> None: ...

    def close(self) -> None:
        self.flush()
