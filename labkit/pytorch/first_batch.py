"""The batch on which the user's work is tried, whole and in two unequal parts."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from labkit.data.dataset import Arrays
from labkit.data.split import Split
from labkit.device import Array
from labkit.pytorch.datasets import Indexed, Stream
from labkit.pytorch.randomness import drawn_by
from labkit.pytorch.tensors import are_equal, map_tensors, to_device

_LABELS_READ = 1024  # of a dataset that has to be read sample by sample


class FirstBatch:
    """It has the samples with the lowest and the highest label, which are the likeliest to fail."""

    def __init__(self, split: Split, size: int, reads_labels: bool, few: int):
        """`few` is how many of its samples suffice for what has nothing to do with its parts."""
        self._few = few
        self._collate: Callable[[list[Any]], Any]
        if isinstance(split, Stream):
            self._samples, self._collate = split.first(size), split.collate
        elif isinstance(split, Indexed):
            extremes = _extremes_of_dataset(split) if reads_labels else []
            self._samples, self._collate = split.read(_rows(split.length, size, extremes)), split.collate
        else:
            assert isinstance(split, Arrays)
            self._samples = _rows(split.length, size, _extremes(split.y)).tolist()
            self._collate = lambda rows: split.batch(np.array(rows))
        self.size = len(self._samples)
        first = max(self.size // 3, min(2, self.size // 2))  # one sample alone would trip a `squeeze()`
        self.part_sizes = [first, self.size - first]
        self.is_random = bool(drawn_by(self.whole)) or not are_equal(self.whole(), self.whole())
        if self.is_random and _has_a_row_each(collated := self.whole(), self.size):
            # Its parts would draw other numbers than the whole, so they are cut from that.
            self._samples = list(range(self.size))
            self._collate = lambda rows: map_tensors(lambda tensor: tensor[rows], collated)
            self.is_random = False

    def whole(self) -> Any:
        """Each call collates anew, as a module may change its batch."""
        return self._batch_of(self._samples)

    def few(self) -> Any:
        return self._batch_of(self._samples[: self._few])

    def parts(self) -> list[Any]:
        first, _ = self.part_sizes
        return [self._batch_of(self._samples[:first]), self._batch_of(self._samples[first:])]

    def _batch_of(self, samples: list[Any]) -> Any:
        return to_device(self._collate(copy.deepcopy(samples)), torch.device("cpu"))


def _has_a_row_each(batch: Any, samples: int) -> bool:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return all(isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (samples,) for leaf in leaves)


def _rows(length: int, size: int, extremes: list[int]) -> Array:
    others = np.random.default_rng(0).choice(length, min(size, length), replace=False).tolist()
    return np.array(list(dict.fromkeys(extremes + others))[:size])


def _extremes(labels: Array) -> list[int]:
    if labels.dtype.kind not in "iu":
        return []
    by_sample = labels.reshape(len(labels), -1)
    return [int(by_sample.min(axis=1).argmin()), int(by_sample.max(axis=1).argmax())]


def _extremes_of_dataset(split: Indexed) -> list[int]:
    [first] = split.read(np.array([0]))
    if not (isinstance(first, tuple | list) and len(first) > 1 and _is_class_number(first[1])):
        return []
    rows = np.unique(np.linspace(0, split.length - 1, _LABELS_READ).astype(int))
    labels = [int(split.read(row[None])[0][1]) for row in rows]
    return rows[_extremes(np.array(labels))].tolist()


def _is_class_number(label: Any) -> bool:
    if isinstance(label, torch.Tensor):
        return label.ndim == 0 and not label.is_floating_point()
    return isinstance(label, int | np.integer)
