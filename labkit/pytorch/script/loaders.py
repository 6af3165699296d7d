"""What a script's DataLoaders hand out: which loader each batch is from, of which epoch, and how large."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, IterableDataset

from labkit.pytorch.script.samples import first_tensor, length_of


@dataclass
class Reading:
    """One pass over a loader."""

    loader: int = 0  # its id
    epoch: int = 0
    asked_for: deque[int] = field(default_factory=deque)  # the sizes of the batches that are on their way


class Loaders:
    def __init__(self) -> None:
        self._epochs: WeakKeyDictionary[DataLoader[Any], int] = WeakKeyDictionary()
        self._readings: WeakKeyDictionary[Any, Reading] = WeakKeyDictionary()  # by iterator

    def next_epoch(self, loader: DataLoader[Any]) -> int:
        self._epochs[loader] = self._epochs.get(loader, -1) + 1
        if loader._iterator is not None:  # one with persistent workers is used again
            self._readings.pop(loader._iterator, None)
        return self._epochs[loader]

    def reading_of(self, iterator: Any) -> Reading:
        return self._readings.setdefault(iterator, Reading())

    def note_indices(self, iterator: Any, indices: Any) -> None:
        if iterator._auto_collation and hasattr(indices, "__len__"):
            self.reading_of(iterator).asked_for.append(len(indices))

    def size_of(self, iterator: Any, batch: Any) -> int:
        """As many samples as the loader asked for, whatever shape its `collate_fn` gave them."""
        asked_for = self.reading_of(iterator).asked_for
        if not asked_for:  # the dataset makes its own batches
            return length_of(batch)
        size = asked_for.popleft()
        if isinstance(iterator._dataset, IterableDataset):  # which may have run out
            tensor = first_tensor(batch)
            if tensor is not None and size not in tensor.shape:
                return min(size, length_of(batch) or size)
        return size
