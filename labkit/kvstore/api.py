"""MXNet's KVStore calls, on top of any store. docs/kvstore.md says where labkit departs from MXNet."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from labkit.comm.channel import check_array, context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.compression.compressors import make_compressor
from labkit.config.settings import Config
from labkit.device import Array, is_contiguous
from labkit.errors import ConfigError
from labkit.kvstore.registry import check_pairing, kind_of, name_of
from labkit.kvstore.states import read_states, write_states
from labkit.kvstore.store import Options
from labkit.kvstore.update import Update
from labkit.optimizer import Optimizer

Key = int | str
Keys = Key | Sequence[Key]


def create(
    name: Any,
    comm: Comm,
    *,
    placement: str = "balanced",
    max_lag: int = 2,
    local_steps: int = 4,
    algorithm: Any = "auto",
) -> "KVStore":
    """Open a store, by name or from a `Strategy`. Every worker opens the same stores, in the same order."""
    checked = Config.of(placement=placement, max_lag=max_lag, local_steps=local_steps)
    return KVStore(name, comm, Options(placement, False, checked.max_lag, checked.local_steps, algorithm))


class KVStore:
    """Keys are ints or strings. Each call takes one with its array, or a list of each."""

    def __init__(self, name: Any, comm: Comm, options: Options):
        kind = kind_of(name)
        check_pairing(name, None, options.algorithm)
        if kind.servers and not comm.servers:
            raise ConfigError(f"{name} needs servers; give spmd servers=1 or more.")
        if kind.servers and (comm.size, comm.rank) != (context_of(comm).workers, context_of(comm).address):
            raise ConfigError(f"{name} serves all workers, so open it on the whole comm and not on a group.")
        self.type = name_of(name)
        self.rank, self.num_workers = comm.rank, comm.size
        self._name, self._algorithm, self._comm = name, options.algorithm, comm
        self._store = kind.open(comm, options)
        self._barriers = comm.group(range(comm.size), f"barriers of {self._store.tag}")
        self._optimizer: Optimizer | None = None
        self._values: dict[str, tuple[int, np.dtype[Any]]] = {}  # each key's size and dtype
        self._pushes: Counter[str] = Counter()

    def init(self, key: Keys, value: Any, barrier: bool = True) -> None:
        """Start a key at rank 0's value. On return it is safe to pull, unless `barrier` is False."""
        for name, (first, *_) in _by_key(key, value):
            if name in self._values:
                raise ValueError(f"Key {name} has been initialised already; to change it, push.")
            if self._store.compressor and first.dtype != np.float32:
                raise ValueError(f"Compression works on float32, and key {name} is {first.dtype}.")
            self._values[name] = first.size, first.dtype
            self._store.init(name, self._summed([first]), [first.shape or (1,)], barrier)

    def push(self, key: Keys, value: Any, priority: float = 0) -> None:
        """Send a copy of `value`, or the sum of a list. It never waits for other workers."""
        self._start(key, value, None, priority, copy=True)

    def pull(self, key: Keys, out: Any, priority: float = 0) -> None:
        """Fill `out`, or each of a list, with a value that includes this worker's earlier pushes."""
        self.ipull(key, out, priority).wait()

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: float = 0) -> None:
        """Both in one round trip. Without `out`, the result replaces `value`."""
        self.ipushpull(key, value, out, priority).wait()

    def ipush(self, key: Keys, value: Any, priority: float = 0) -> Handle:
        """Like `push`, but `value` is lent until the handle completes, which may take a whole round."""
        return self._start(key, value, None, priority)

    def ipull(self, key: Keys, out: Any, priority: float = 0) -> Handle:
        """Like `pull`, but it returns at once. `out` is filled once the handle's `wait` has returned."""
        return self._start(key, None, out, priority)

    def ipushpull(self, key: Keys, value: Any, out: Any = None, priority: float = 0) -> Handle:
        """Like `pushpull`, but it returns at once, and both arrays are lent."""
        return self._start(key, value, value if out is None else out, priority)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: float = 0) -> None:
        """`init`, then `pull`."""
        self.init(key, value)
        self.pull(key, out, priority)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Have pushes treated as gradients. Every worker calls it; later changes to the rate are followed."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError("set_optimizer takes the result of labkit.optimizer.create(...).")
        self._optimizer = optimizer

    def set_gradient_compression(self, compression: Any) -> None:
        """Compress pushes: a name, a dict like {"type": "2bit", "threshold": 0.5} or a Compressor."""
        if self._values:
            raise ValueError("Call set_gradient_compression before the first init.")
        compressor = make_compressor(compression)
        check_pairing(self._name, compressor, self._algorithm)
        self._store.compressor = compressor

    def barrier(self) -> None:
        """Wait for every worker. A pull after it includes all pushes before it, as far as rounds allow."""
        self._store.flush()
        self._barriers.barrier()

    def save_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Every worker calls it, and rank 0 writes the file."""
        self.barrier()
        states = {name: self._store.optimizer_state(name) for name in sorted(self._values)}
        if self.rank == 0:
            write_states(Path(path), states, self._pushes)
        self._barriers.barrier()

    def load_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Every worker calls it, after `init`. Rank 0 reads the file, which may be from another store."""
        self.barrier()
        content = np.frombuffer(Path(path).read_bytes() if self.rank == 0 else b"", "uint8")
        self._barriers.broadcast(length := np.array([content.size]))
        self._barriers.broadcast(content := np.resize(content, length[0]))
        sizes = {name: size for name, (size, _) in self._values.items()}
        states, self._pushes = read_states(Path(path), content.tobytes(), sizes)
        for name in sorted(states):
            self._store.restore_optimizer_state(name, states[name])
        self._barriers.barrier()

    def _start(self, key: Keys, value: Any, out: Any, priority: float, copy: bool = False) -> Handle:
        if value is None and out is None:
            raise TypeError("Expected an array, not None.")
        pushes = [] if value is None else list(_by_key(key, value))
        pulls = [] if out is None else list(_by_key(key, out))
        for name, arrays in pushes + pulls:  # all of them, before anything is sent
            self._check(name, arrays)
        for name, _ in pushes:
            self._check_optimizer(name)
        handle = _Exchanges(self._comm)
        for position, (name, _) in enumerate(pushes or pulls):
            grads, into, update = None, None, Update()
            if pushes:
                arrays, update = pushes[position][1], self._next_update(name)
                spoilt = self._store.overwrites_grads and out is not value
                lend = len(arrays) == 1 and not (copy or spoilt) and is_contiguous(arrays[0])
                grads = arrays[0].reshape(-1) if lend else self._summed(arrays)
            if pulls:
                first, *others = pulls[position][1]
                direct = is_contiguous(first)
                into = first.reshape(-1) if direct else self._comm.empty_like(first, first.size)
                handle.copies += [(into, target) for target in (others if direct else (first, *others))]
            handle.parts.append(self._store.exchange(name, grads, into, update, priority))
        return handle

    def _check(self, name: str, arrays: list[Array]) -> None:
        if name not in self._values:
            raise LookupError(f"Key {name} has not been initialised; call init first.")
        size, dtype = self._values[name]
        for array in arrays:
            if (array.size, array.dtype) != (size, dtype):
                raise ValueError(f"Key {name} holds {size} {dtype} values, not {array.size} {array.dtype}.")

    def _check_optimizer(self, name: str) -> None:
        if self._optimizer is None and not self._store.identical:
            raise RuntimeError(
                f"{self.type} applies each push on its own, so it needs an optimizer: "
                "call kv.set_optimizer(labkit.optimizer.create('sgd', ...)) before pushing."
            )
        if self._optimizer and self._values[name][1].kind != "f":
            raise ValueError(
                f"An optimizer needs floating-point values; key {name} is {self._values[name][1]}."
            )

    def _next_update(self, name: str) -> Update:
        """A schedule counts this worker's pushes, and so runs at the same pace in every store."""
        step, optimizer = self._pushes[name], self._optimizer
        self._pushes[name] += 1
        if optimizer:
            schedule: Callable[[int], float] = optimizer.lr_scheduler or (lambda update: 1.0)
            rate = optimizer.learning_rate * schedule(step + 1)
            optimizer = replace(optimizer, learning_rate=float(rate), lr_scheduler=None)
        return Update(optimizer, step)

    def _summed(self, arrays: list[Array]) -> Array:
        total = self._comm.empty_like(arrays[0])
        total[...] = arrays[0]
        for array in arrays[1:]:
            total += array.reshape(total.shape)
        return total.reshape(-1)


class _Exchanges:
    """The handle of one call."""

    def __init__(self, comm: Comm):
        self.parts: list[Handle] = []
        self.copies: list[tuple[Array, Array]] = []  # from what the store fills, to the caller's other arrays
        self._comm = comm

    @property
    def done(self) -> bool:
        return all(part.done for part in self.parts)

    def wait(self) -> None:
        with self._comm.work("wait"):
            for part in self.parts:
                part.wait()
        while self.copies:
            filled, target = self.copies.pop()
            target[...] = filled.reshape(target.shape)


def _by_key(key: Keys, value: Any) -> Iterator[tuple[str, list[Array]]]:
    """Each key as a string, with its array or arrays as a list."""
    keys: Sequence[Any] = key if isinstance(key, list | tuple | range) else [key]
    values = value if keys is key else [value]
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise ValueError(f"A list of {len(keys)} keys needs a list of as many arrays.")
    for each, arrays in zip(keys, values, strict=True):
        if isinstance(each, bool) or not isinstance(each, int | np.integer | str):
            raise TypeError(f"A key is an int or a string, not {each!r}.")
        arrays = list(arrays) if isinstance(arrays, list | tuple) and arrays else [arrays]
        for array in arrays:
            check_array(array)
        yield (repr(each) if isinstance(each, str) else str(each)), arrays
