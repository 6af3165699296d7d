"""Datasets as PyTorch knows them: anything with a length and an index, and streams.

Random augmentation is seeded anew for each sample. So it differs from rank to rank and from epoch to
epoch, and yet a run repeats, resumes and changes size with the very same samples.
"""

import copy
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from labkit.data.split import Split, Streamed
from labkit.device import Array
from labkit.errors import DataError
from labkit.pytorch.randomness import (
    SHARED,
    DrawingFrom,
    Generator,
    drawn_by,
    generators_in,
    reseed,
    states_kept,
)
from labkit.pytorch.tensors import are_equal

Collate = Callable[[list[Any]], Any]

_PROBED = 4  # samples, to see which generators a dataset draws from
_END = object()
_drawing = threading.Lock()  # validation may read while a lane reads ahead


class Collated(Split):
    """Samples that `collate` makes into batches."""

    def __init__(self, collate: Collate | None):
        self.collate = collate or usual_collate
        self._drawn: list[Generator] = []
        self._own_torch: torch.Generator | None = None  # which stands in for the shared one

    def read(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> list[Any]:
        return list(rows)

    def batch(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> Any:
        samples = self.read(rows, entropy)
        first = [] if self.length is None else [int(rows[0])]
        with self._seeded(*entropy, *first, 1):
            return self.collate(samples)

    def _find_generators(self, read_some: Callable[[], Any], own: list[Generator]) -> None:
        with states_kept([*SHARED, *own]):
            self._drawn = drawn_by(read_some, [*SHARED, *own])
            if "torch" in self._drawn:
                private = torch.Generator()
                with DrawingFrom(private):
                    still_draws = drawn_by(read_some, ["torch"])
                if not still_draws:
                    self._own_torch = self._drawn[self._drawn.index("torch")] = private
        self.generators = frozenset(each for each in self._drawn if isinstance(each, str))

    @contextmanager
    def _seeded(self, *entropy: int) -> Iterator[None]:
        if not self._drawn:
            yield
            return
        with _drawing, DrawingFrom(self._own_torch) if self._own_torch else nullcontext():
            reseed(self._drawn, entropy)
            yield


class Indexed(Collated):
    """These `rows` of a dataset that has a length; with None, all of them."""

    def __init__(self, dataset: Any, rows: Array | None, collate: Collate | None):
        super().__init__(collate)
        self._dataset = dataset
        self._rows = rows
        some = np.linspace(0, self.length - 1, _PROBED).astype(int)
        own = generators_in((dataset, collate))
        self._find_generators(lambda: self.collate(self._read_now(some)), own)

    @property
    def length(self) -> int:
        return len(self._dataset if self._rows is None else self._rows)

    def read(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> list[Any]:
        if not self._drawn:
            return self._read_now(rows)
        samples = []
        for row in rows.tolist():
            with self._seeded(*entropy, row, 0):
                samples += self._read_now(np.array([row]))
        return samples

    def _read_now(self, rows: Array) -> list[Any]:
        indices = (rows if self._rows is None else self._rows[rows]).tolist()
        if read_many := getattr(self._dataset, "__getitems__", None):
            return read_many(indices)
        return [self._dataset[index] for index in indices]


class Stream(Collated):
    """An `IterableDataset`. Generators of its own are left alone, as every worker must see the same."""

    def __init__(self, dataset: Any, collate: Collate | None):
        super().__init__(collate)
        self._dataset = dataset
        self._find_generators(lambda: self.collate(self.first(_PROBED)), generators_in(collate))

    @property
    def length(self) -> None:
        return None

    def first(self, count: int) -> list[Any]:
        samples = list(itertools.islice(copy.deepcopy(self._dataset), count))
        if not samples:
            raise DataError("The stream gives no sample.")
        return samples

    def repeats(self) -> bool:
        """Whether two workers would get the same first samples."""
        with states_kept():
            batches = [self.batch(np.fromiter(self._start_of_stream(), object)) for _ in range(2)]
        return are_equal(*batches)

    def _start_of_stream(self) -> Iterator[Any]:
        return (each.sample for each in itertools.islice(self.stream(seed=0), _PROBED))

    def stream(self, seed: int) -> Iterator[Streamed]:
        dataset = copy.deepcopy(self._dataset)  # ranks may share this object, and so may runs
        for epoch in itertools.count():
            samples = self._one_epoch(dataset, seed, epoch)
            sample = next(samples, _END)
            if sample is _END:
                raise DataError(f"The stream gives no sample in epoch {epoch}; `__iter__` must start anew.")
            for following in samples:
                yield Streamed(sample, ends_epoch=False)
                sample = following
            yield Streamed(sample, ends_epoch=True)

    def _one_epoch(self, dataset: Any, seed: int, epoch: int) -> Iterator[Any]:
        with self._seeded(seed, epoch, 2):
            if hasattr(dataset, "set_epoch"):  # by which Hugging Face's streams shuffle anew
                dataset.set_epoch(epoch)
            samples = iter(dataset)
        for position in itertools.count():
            with self._seeded(seed, epoch, position, 0):
                sample = next(samples, _END)
            if sample is _END:
                return
            yield sample


class Columns:
    """A tuple or a dict of arrays of one length, as a dataset."""

    def __init__(self, columns: Any):
        self._columns = columns
        lengths = set(_lengths(columns))
        if len(lengths) != 1:
            raise DataError(
                f"The arrays of a dataset must have one length, and these have {sorted(lengths)}."
            )
        [self._length] = lengths

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, row: int) -> Any:
        return _row_of(self._columns, row)


def _lengths(columns: Any) -> list[int]:
    if isinstance(columns, Mapping):
        columns = tuple(columns.values())
    if isinstance(columns, tuple):
        return [length for column in columns for length in _lengths(column)]
    return [len(columns)]


def _row_of(columns: Any, row: int) -> Any:
    if isinstance(columns, Mapping):
        return {name: _row_of(column, row) for name, column in columns.items()}
    if isinstance(columns, tuple):
        return tuple(_row_of(column, row) for column in columns)
    return getattr(columns, "iloc", columns)[row]  # pandas would look `row` up as a label


def usual_collate(samples: list[Any]) -> Any:
    """PyTorch's, except that a list of numbers, such as a row of tokens, counts as a tensor."""
    return default_collate([_lists_as_tensors(sample, is_whole=True) for sample in samples])


def _lists_as_tensors(part: Any, is_whole: bool = False) -> Any:
    if isinstance(part, Mapping):
        return {name: _lists_as_tensors(value) for name, value in part.items()}
    if isinstance(part, list) and _holds_numbers(part):
        return torch.tensor(part)
    if type(part) in (list, tuple) and is_whole:
        return tuple(_lists_as_tensors(value) for value in part)
    return part


def _holds_numbers(values: list[Any]) -> bool:
    return all(isinstance(value, Number) for value in values) or all(
        isinstance(value, list) and _holds_numbers(value) for value in values
    )
