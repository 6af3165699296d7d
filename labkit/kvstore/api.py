"""MXNet's KVStore calls, on top of any store. docs/kvstore.md says where labkit departs from MXNet."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from labkit.comm.channel import check_array, context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.compression.compressors import make_compressor
from labkit.compression.named_shapes import named
from labkit.config.groups import ExchangeSettings
from labkit.device import Array, Shape, is_contiguous
from labkit.errors import ConfigError
from labkit.kvstore.registry import check_pairing, name_of, open_store, traits_of
from labkit.kvstore.row_sparse import RowSparse, checked_rows, pull_rows, push_rows
from labkit.kvstore.served import ServerStore
from labkit.kvstore.states import read_states, write_states
from labkit.kvstore.update import Update
from labkit.optimizer import DCASGD, Optimizer

Key = int | str
Keys = Key | Sequence[Key]


class _Value(NamedTuple):
    size: int
    dtype: np.dtype[Any]
    shape: Shape


def create(
    name: Any,
    comm: Comm,
    *,
    placement: Literal["balanced", "hashed"] = "balanced",
    max_lag: int = 2,
    local_steps: int = 4,
    algorithm: Any = "auto",
) -> "KVStore":
    """Open a key-value store on this worker, and return it as a `KVStore`.

    `name` is one of the stores in docs/algorithms.md#stores, or your own `Strategy` or `ServerPolicy`. The
    arguments after `comm` are as in docs/settings.md#exchange. Every worker must open the same stores, in the
    same order.
    """
    settings = ExchangeSettings(
        kvstore=name, placement=placement, max_lag=max_lag, local_steps=local_steps, algorithm=algorithm
    )
    return KVStore(comm, settings)


class KVStore:
    """What `create` returns: a store that holds an array for each key, shared by all workers.

    A key is an int or a string. Each call takes one key with its array, or a list of keys with a list of
    arrays. A message with a higher `priority` overtakes those that have not yet left.
    """

    def __init__(self, comm: Comm, settings: ExchangeSettings):
        check_pairing(settings)

        self.type = name_of(settings.kvstore)
        """The store's name, such as `"dist_sync"`."""

        self.rank = comm.rank
        """This worker's rank."""

        self.num_workers = comm.size
        """How many workers share the store."""

        if traits_of(settings.kvstore).has_servers:
            _check_reaches_servers(self.type, comm)
        if traits_of(settings.kvstore).catches_up:
            raise ConfigError(f"{self.type} makes workers skip steps, which only labkit.train can do.")
        self._comm = comm
        self._settings = settings
        self._store = open_store(comm, settings)
        self._barriers = comm.group(range(comm.size), f"barriers of {self._store.tag}")
        self._optimizer: Optimizer | None = None
        self._values: dict[str, _Value] = {}  # by key
        self._pushes: Counter[str] = Counter()

    def init(self, key: Keys, value: Any, barrier: bool = True) -> None:
        """Add a key, which starts with the `value` that rank 0 gives. Every worker must call this.

        It is safe to pull the key as soon as this returns, unless `barrier` is False.
        """
        for name, (first, *_) in _by_key(key, value):
            if name in self._values:
                raise ValueError(f"Key {name} has been initialised already; to change it, push.")
            if self._store.compressor and first.dtype != np.float32:
                raise ValueError(f"Compression works on float32, and key {name} is {first.dtype}.")
            if isinstance(first, RowSparse):
                first = first.to_dense()
            self._values[name] = _Value(first.size, first.dtype, first.shape)
            self._store.init(name, self._summed([first]), [named(name, first.shape or (1,))], barrier)

    def push(self, key: Keys, value: Any, priority: float = 0) -> None:
        """Send a copy of `value` to the store, or the sum of a list of arrays.

        This never waits for other workers.
        """
        self._start(key, value, None, priority, copy=True)

    def pull(self, key: Keys, out: Any, priority: float = 0) -> None:
        """Fill `out`, or each array of a list, with a value that includes this worker's earlier pushes."""
        self.ipull(key, out, priority).wait()

    def row_sparse_pull(self, key: Keys, out: Any, priority: float = 0, row_ids: Any = None) -> None:
        """Pull only the rows whose numbers are in `row_ids`.

        If `out` is a `RowSparse`, it then holds just those rows. An ordinary array keeps its other rows.
        """
        if row_ids is None:
            raise TypeError("row_sparse_pull needs row_ids, the numbers of the rows to pull.")
        pulls = list(_by_key(key, out))
        of_each_key = row_ids if isinstance(key, list | tuple | range) else [row_ids]
        if len(of_each_key) != len(pulls):
            raise ValueError(f"A list of {len(pulls)} keys needs a list of as many row_ids.")
        for (name, targets), ids in zip(pulls, of_each_key, strict=True):
            self._check(name, targets)
            store = self._store_for_rows(name, targets)
            rows = np.unique(checked_rows(ids, self._values[name].shape))
            pull_rows(store, name, rows, targets, priority)

    def pushpull(self, key: Keys, value: Any, out: Any = None, priority: float = 0) -> None:
        """Push and then pull, in one round trip. Without `out`, the result replaces `value`."""
        self.ipushpull(key, value, out, priority).wait()

    def ipush(self, key: Keys, value: Any, priority: float = 0) -> Handle:
        """Like `push`, but it does not copy `value`, and it returns a handle.

        Leave `value` unchanged until the handle is done, which may be only once every worker has pushed.
        """
        return self._start(key, value, None, priority)

    def ipull(self, key: Keys, out: Any, priority: float = 0) -> Handle:
        """Like `pull`, but it returns a handle at once. `out` is filled once its `wait()` has returned."""
        return self._start(key, None, out, priority)

    def ipushpull(self, key: Keys, value: Any, out: Any = None, priority: float = 0) -> Handle:
        """Like `pushpull`, but it returns a handle at once. Leave both arrays alone until it is done."""
        return self._start(key, value, value if out is None else out, priority)

    def broadcast(self, key: Keys, value: Any, out: Any, priority: float = 0) -> None:
        """Add a key with `init`, and then `pull` it, so that every worker has rank 0's value in `out`."""
        self.init(key, value)
        self.pull(key, out, priority)

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """Have the store treat each push as a gradient, and update the key's value with this optimizer.

        Every worker must call it. If you change the optimizer's learning rate later, the store follows.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError("set_optimizer takes the result of labkit.optimizer.create(...).")
        self._optimizer = optimizer

    def set_gradient_compression(self, compression: Any) -> None:
        """Have pushes compressed. Call this before the first `init`.

        `compression` is a name, a dict such as `{"type": "2bit", "threshold": 0.5}`, or a `Compressor`.
        """
        if self._values:
            raise ValueError("Call set_gradient_compression before the first init.")
        compressor = make_compressor(compression)
        check_pairing(self._settings.model_copy(update={"compression": compressor}))
        self._store.compressor = compressor

    def barrier(self) -> None:
        """Wait until every worker has called this.

        A pull after it includes all pushes before it, except in a round that still lacks a worker's push.
        """
        self._store.flush()
        self._barriers.barrier()

    def save_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Save the optimizer's state, such as momentum. Every worker calls it, and rank 0 writes."""
        self.barrier()
        states = {name: self._store.optimizer_state(name) for name in sorted(self._values)}
        if self.rank == 0:
            write_states(Path(path), states, self._pushes)
        self._barriers.barrier()

    def load_optimizer_states(self, path: str | os.PathLike[str]) -> None:
        """Load the optimizer's state from a file, which another kind of store may have saved.

        Every worker calls it, after `init`, and rank 0 reads the file.
        """
        self.barrier()
        content = self._from_rank_0(Path(path).read_bytes() if self.rank == 0 else b"")
        sizes = {name: value.size for name, value in self._values.items()}
        states, self._pushes = read_states(Path(path), content, sizes)
        for name in sorted(states):
            self._store.restore_optimizer_state(name, states[name])
        self._barriers.barrier()

    def _from_rank_0(self, content: bytes) -> bytes:
        length = np.array([len(content)])
        self._barriers.broadcast(length)
        array = np.resize(np.frombuffer(content, "uint8"), length[0])
        self._barriers.broadcast(array)
        return array.tobytes()

    def _start(self, key: Keys, value: Any, out: Any, priority: float, copy: bool = False) -> Handle:
        """Start a push of `value`, a pull into `out`, or both. With `copy`, `value` is not lent."""
        if value is None and out is None:
            raise TypeError("Expected an array, not None.")
        pushes = [] if value is None else list(_by_key(key, value))
        pulls = [] if out is None else list(_by_key(key, out))
        for name, arrays in pushes + pulls:  # all of them, before anything is sent
            self._check(name, arrays)
        for name, _ in pushes:
            self._check_optimizer(name)
        if any(isinstance(array, RowSparse) for _, arrays in pulls for array in arrays):
            raise TypeError("A RowSparse is filled by row_sparse_pull; other pulls take an ordinary array.")

        would_be_spoilt = self._store.overwrites_grads and out is not value
        may_lend = not (copy or would_be_spoilt)
        handle = _Exchanges(self._comm)
        for position, (name, _) in enumerate(pushes or pulls):
            update = self._next_update(name) if pushes else Update()
            arrays = pushes[position].arrays if pushes else []
            if any(isinstance(array, RowSparse) for array in arrays):
                handle.parts.append(
                    push_rows(self._store_for_rows(name, arrays), name, arrays, update, priority)
                )
                arrays, update = [], Update()
                if not pulls:
                    continue
            grads = self._to_push(arrays, may_lend) if arrays else None
            into = handle.destination(pulls[position].arrays) if pulls else None
            handle.parts.append(self._store.exchange(name, grads, into, update, priority))
        return handle

    def _to_push(self, arrays: list[Array], may_lend: bool) -> Array:
        if may_lend and len(arrays) == 1 and is_contiguous(arrays[0]):
            return arrays[0].reshape(-1)
        return self._summed(arrays)

    def _check(self, name: str, arrays: list[Array]) -> None:
        if name not in self._values:
            raise LookupError(f"Key {name} has not been initialised; call init first.")
        size, dtype, _ = self._values[name]
        for array in arrays:
            if (array.size, array.dtype) != (size, dtype):
                raise ValueError(f"Key {name} holds {size} {dtype} values, not {array.size} {array.dtype}.")

    def _store_for_rows(self, name: str, arrays: list[Array]) -> ServerStore:
        store, shape = self._store, self._values[name].shape
        if not (isinstance(store, ServerStore) and store.traits.takes_rows):
            raise ValueError(f"{self.type} cannot send single rows; use dist_sync, dist_async or dist_ssp.")
        if store.compressor or isinstance(self._optimizer, DCASGD):
            raise ValueError("Row-sparse pushes and pulls go with neither compression nor dcasgd.")
        for array in arrays:
            if array.shape != shape:
                raise ValueError(f"Key {name} has the shape {shape}, not {array.shape}.")
        return store

    def _check_optimizer(self, name: str) -> None:
        if self._optimizer is None and not self._store.identical:
            raise RuntimeError(
                f"{self.type} applies each push on its own, so it needs an optimizer: "
                "call kv.set_optimizer(labkit.optimizer.create('sgd', ...)) before pushing."
            )
        if self._optimizer and self._values[name].dtype.kind != "f":
            raise ValueError(
                f"An optimizer needs floating-point values; key {name} is {self._values[name].dtype}."
            )

    def _next_update(self, name: str) -> Update:
        """A schedule counts this worker's pushes, and so runs at the same pace in every store."""
        step = self._pushes[name]
        self._pushes[name] += 1
        optimizer = self._optimizer
        if optimizer:
            rate = optimizer.learning_rate
            if optimizer.lr_scheduler:
                rate *= optimizer.lr_scheduler(step + 1)
            optimizer = replace(optimizer, learning_rate=float(rate), lr_scheduler=None)
        return Update(optimizer, step, share=1 / self.num_workers)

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
        self._copies: list[tuple[Array, Array]] = []  # from what the store fills, to the caller's arrays
        self._comm = comm

    def destination(self, targets: list[Array]) -> Array:
        """A flat array for the store to fill. By the end of `wait`, each target has its values."""
        first, *others = targets
        if is_contiguous(first):
            filled = first.reshape(-1)
            self._copies += [(filled, target) for target in others]
        else:
            filled = self._comm.empty_like(first, first.size)
            self._copies += [(filled, target) for target in targets]
        return filled

    @property
    def done(self) -> bool:
        return all(part.done for part in self.parts)

    def wait(self) -> None:
        with self._comm.work("wait"):
            for part in self.parts:
                part.wait()
        while self._copies:
            filled, target = self._copies.pop()
            target[...] = filled.reshape(target.shape)


def _check_reaches_servers(name: str, comm: Comm) -> None:
    if not comm.servers:
        raise ConfigError(f"{name} needs servers; give spmd servers=1 or more.")
    context = context_of(comm)
    if comm.size != context.workers or comm.rank != context.address:
        raise ConfigError(f"{name} serves all workers, so open it on the whole comm and not on a group.")


class _Keyed(NamedTuple):
    name: str  # the key as a string, in which 3 and "3" still differ
    arrays: list[Array]


def _by_key(key: Keys, value: Any) -> Iterator[_Keyed]:
    """A call takes a key or a list of keys, and for each an array or a list of arrays."""
    many = isinstance(key, list | tuple | range)
    keys: Any = key if many else [key]
    values = value if many else [value]
    if not isinstance(values, list | tuple) or len(values) != len(keys):
        raise ValueError(f"A list of {len(keys)} keys needs a list of as many arrays.")
    for each, given in zip(keys, values, strict=True):
        if isinstance(each, bool) or not isinstance(each, int | np.integer | str):
            raise TypeError(f"A key is an int or a string, not {each!r}.")
        arrays = list(given) if isinstance(given, list | tuple) and given else [given]
        for array in arrays:
            if not isinstance(array, RowSparse):
                check_array(array)
        yield _Keyed(repr(each) if isinstance(each, str) else str(each), arrays)
