"""Pushing and pulling only some rows of a table, as MXNet's row-sparse keys do."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from labkit.comm.channel import check_array
from labkit.comm.endpoint import Handle
from labkit.device import Array, Shape, beside, namespace, to_host
from labkit.kvstore.selection import Selection
from labkit.kvstore.served import Rows, ServerStore
from labkit.kvstore.store import Outcome
from labkit.kvstore.update import Update


class RowSparse:
    """An array of this `shape` in which only some rows are not zero, such as an embedding's gradient.

    `data[i]` is the row with the number `indices[i]`. Rows may come in any order, and those with the same
    number are summed.

    >>> RowSparse(np.ones((3, 2)), [2, 0, 2], shape=(3, 2)).to_dense()
    array([[1., 1.],
           [0., 0.],
           [2., 2.]])
    """

    def __init__(self, data: Array, indices: Any, shape: Shape):
        check_array(data)
        self.shape = tuple(shape)
        indices = checked_rows(indices, self.shape)
        if data.shape != (len(indices), *self.shape[1:]):
            wanted = (len(indices), *self.shape[1:])
            raise ValueError(
                f"data should have a row for each index, so the shape {wanted}; not {data.shape}."
            )
        self.indices, places = np.unique(indices, return_inverse=True)
        summed = np.zeros((len(self.indices), *self.shape[1:]), data.dtype)
        np.add.at(summed, places, to_host(data))
        self.data = beside(data, summed)

    @classmethod
    def zeros(cls, shape: Shape, dtype: Any = "float32") -> "RowSparse":
        """Return one that has no rows yet, for `row_sparse_pull` to fill."""
        return cls(np.empty((0, *shape[1:]), dtype), [], shape)

    def __repr__(self) -> str:
        return f"<RowSparse {self.shape} {self.dtype}, with {len(self.indices)} of its rows>"

    @property
    def dtype(self) -> Any:
        return self.data.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def to_dense(self) -> Array:
        """Return the whole array as an ordinary one, with zeros in the other rows."""
        dense = namespace(self.data).zeros(self.shape, self.dtype)
        dense[beside(dense, self.indices)] = self.data
        return dense


def checked_rows(row_ids: Any, shape: Shape) -> np.ndarray:
    """As a flat array on the host."""
    if not shape:
        raise ValueError("A single number has no rows.")
    rows = to_host(row_ids).reshape(-1)
    if rows.dtype.kind not in "iuf" or (rows != np.round(rows)).any():
        raise ValueError(f"Rows are numbered with whole numbers, and these are {rows!s:.60}.")
    outside = rows[(rows < 0) | (rows >= shape[0])]
    if len(outside):
        raise IndexError(f"There is no row {outside[0]:.0f}; the rows are 0 to {shape[0] - 1}.")
    return rows.astype("int64")


def push_rows(store: ServerStore, key: str, arrays: list[Any], update: Update, priority: float) -> Handle:
    """Push the sum of `arrays`. As in MXNet the update is lazy: it leaves all other rows alone."""
    if not all(isinstance(array, RowSparse) for array in arrays):
        raise TypeError("The arrays of one push should all be RowSparse, or none of them.")
    data = namespace(arrays[0].data).concatenate([array.data for array in arrays])
    total = RowSparse(data, np.concatenate([array.indices for array in arrays]), arrays[0].shape)
    rows = Rows(
        pushed=Selection.of_rows(total.indices, math.prod(total.shape[1:])), pulled=Selection.of_parts([])
    )
    return store.exchange(key, total.data.reshape(-1), None, replace(update, lazy=True), priority, rows)


def pull_rows(store: ServerStore, key: str, rows: np.ndarray, targets: list[Any], priority: float) -> None:
    first = targets[0]
    pulled = Selection.of_rows(rows, math.prod(first.shape[1:]))
    data = np.empty((len(rows), *first.shape[1:]), first.dtype)
    with store.comm.work("wait"):
        store.exchange(
            key, None, data.reshape(-1), Update(), priority, Rows(Selection.of_parts([]), pulled)
        ).wait()
    for target in targets:
        if isinstance(target, RowSparse):
            target.indices, target.data = rows.copy(), beside(target.data, data.copy())
        else:
            target[beside(target, rows)] = beside(target, data)


def exchange_rows(
    store: ServerStore,
    key: str,
    rows: Rows,
    grads: Array | None,
    out: Array,
    update: Update,
    priority: float = 0,
) -> Handle:
    """`grads` has only the pushed values. The pulled ones go to their own places in the whole, flat `out`."""
    pulled = store.comm.empty_like(out, rows.pulled.size)
    return _Placing(store.exchange(key, grads, pulled, update, priority, rows), pulled, out, rows)


class _Placing:
    def __init__(self, exchange: Handle, pulled: Array, out: Array, rows: Rows):
        self._exchange = exchange
        self._pulled = pulled
        self._out = out
        self._selection = rows.pulled

    @property
    def done(self) -> bool:
        return self._exchange.done

    def wait(self) -> Outcome:
        outcome: Outcome = self._exchange.wait()
        self._out[beside(self._out, self._selection.positions)] = self._pulled
        return outcome
