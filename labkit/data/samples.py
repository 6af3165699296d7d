"""Labelled samples, as the readers of files and arrays give them."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from labkit.data.lazy import LazyArray
from labkit.device import Array
from labkit.errors import DataError


@dataclass
class Samples:
    """Features and labels as a reader found them."""

    source: str
    x: Array
    y: Array
    encoding: dict[str, Any] | None = None  # how a table's cells became these features, as plain data
    notes: list[str] = field(default_factory=list)  # what the reader guessed or changed, in sentences

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array) -> "Samples":
        return replace(self, x=self.x[rows], y=self.y[rows])

    @classmethod
    def checked(cls, source: str, x: Any, y: Any) -> "Samples":
        """Samples from anything that NumPy can convert. Numbers keep their type."""
        try:
            x = x if isinstance(x, LazyArray) else _as_features(x)
            y = np.asarray(y)
        except (TypeError, ValueError) as error:
            raise DataError(f"{source}: the features are not a table of numbers ({error}).") from None
        if not (x.shape and y.shape and len(x) == len(y) and all(x.shape)):
            label_count = len(y) if y.shape else 1
            raise DataError(f"{source}: there are {label_count} labels for features of shape {x.shape}.")
        return cls(source, x, y)

    def with_features_as(self, dtype: str) -> "Samples":
        """Bytes stay bytes until a batch is taken, which spares memory."""
        if isinstance(self.x, LazyArray) or self.x.dtype == np.uint8:
            return self
        with np.errstate(over="ignore"):  # what overflows is refused, as infinite
            x = self.x.astype(dtype)
        finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
        if not finite.all():
            raise DataError(f"{self.source}: sample {finite.argmin()} has a feature that is NaN or infinite.")
        return replace(self, x=x)

    def as_classes(self) -> "Samples":
        y = self.y[:, 0] if self.y.shape[1:] == (1,) else self.y
        if y.ndim != 1:
            raise DataError(
                f"{self.source}: labels have shape {y.shape}; give one a sample (one-hot: use argmax)."
            )
        return replace(self, y=_checked_labels(self.source, y))

    def as_numbers(self, dtype: str, allows_gaps: bool = False) -> "Samples":
        if self.y.dtype.kind not in "biuf" or not (allows_gaps or np.isfinite(self.y).all()):
            raise DataError(f"{self.source}: this loss needs targets that are all finite numbers.")
        return replace(self, y=self.y.astype(dtype))


class Parts(NamedTuple):
    """What a reader found: a set to train on, and the test set that came with it, if one did."""

    train: Samples
    test: Samples | None = None


def _as_features(x: Any) -> Array:
    x = np.asarray(x)
    if x.dtype.kind == "c":
        raise TypeError("they are complex")
    if x.dtype.kind not in "biuf":
        x = x.astype("float64")
    return x[:, None] if x.ndim == 1 else x


def _checked_labels(source: str, y: Array) -> Array:
    if y.dtype == object:
        missing = [
            row for row, label in enumerate(y) if not isinstance(label, str | int | float | np.generic)
        ]
        missing = missing or [row for row, label in enumerate(y) if label != label]  # NaN
        if missing:
            raise DataError(f"{source}: sample {missing[0]} has no label.")
        y = np.array(y.tolist())
    if y.dtype.kind == "f":
        whole = np.isfinite(y) & (y == np.round(y))
        if not whole.all():
            row = whole.argmin()
            raise DataError(
                f"{source}: sample {row} has the label {y[row]}, which is no class. "
                "To predict numbers, give a PyTorch model and loss=."
            )
        y = y.astype("int64")
    return y
