"""Labelled samples, ready to train on."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from labkit.data.lazy import LazyArray
from labkit.device import Array, Shape
from labkit.errors import ConfigError, DataError

_MODEST = 8.0  # features no larger than this train well as they are


@dataclass
class Samples:
    """Features and labels as a reader found them."""

    source: str
    x: Array
    y: Array
    columns: list[str] | None = None  # the features' names, in a table with a header
    encoding: dict[str, Any] | None = None  # how a table's cells became these features, as plain data
    notes: list[str] = field(default_factory=list)  # what the reader guessed or changed, in sentences

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array) -> "Samples":
        return Samples(self.source, self.x[rows], self.y[rows])

    @classmethod
    def checked(cls, source: str, x: Any, y: Any) -> "Samples":
        """Samples from anything that NumPy can convert. Features stay bytes, or else become float32."""
        try:
            x = x if isinstance(x, LazyArray) else _as_features(x)
            y = np.asarray(y)
        except (TypeError, ValueError) as error:
            raise DataError(f"{source}: the features are not a table of numbers ({error}).") from None
        if not (x.shape and y.shape and len(x) == len(y) and all(x.shape)):
            label_count = len(y) if y.shape else 1
            raise DataError(f"{source}: there are {label_count} labels for features of shape {x.shape}.")
        if not isinstance(x, LazyArray) and x.dtype != np.uint8:
            finite = np.isfinite(x).reshape(len(x), -1).all(axis=1)
            if not finite.all():
                raise DataError(f"{source}: sample {finite.argmin()} has a feature that is NaN or infinite.")
        return cls(source, x, y)

    def in_order_of(self, other: "Samples") -> "Samples":
        """Two tables may have the same columns in different orders."""
        if not (self.columns and other.columns) or self.columns == other.columns:
            return self
        if sorted(self.columns) != sorted(set(other.columns)):
            raise DataError(
                f"{self.source} has the columns {self.columns}, but {other.source} {other.columns}."
            )
        return Samples(self.source, self.x[:, [self.columns.index(name) for name in other.columns]], self.y)

    def as_classes(self) -> "Samples":
        y = self.y[:, 0] if self.y.shape[1:] == (1,) else self.y
        if y.ndim != 1:
            raise DataError(
                f"{self.source}: labels have shape {y.shape}; give one a sample (one-hot: use argmax)."
            )
        return Samples(self.source, self.x, _checked_labels(self.source, y))

    def as_numbers(self) -> "Samples":
        if self.y.dtype.kind not in "biuf" or not np.isfinite(self.y).all():
            raise DataError(f"{self.source}: this loss needs targets that are all finite numbers.")
        return Samples(self.source, self.x, self.y.astype("float32"))


class Parts(NamedTuple):
    """What a reader found: a set to train on, and the test set that came with it, if one did."""

    train: Samples
    test: Samples | None = None


def _as_features(x: Any) -> Array:
    x = np.asarray(x)
    if x.dtype.kind == "c":
        raise TypeError("they are complex")
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):  # what overflows is refused later, as infinite
            x = x.astype("float32")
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


@dataclass
class Split:
    """Samples whose labels are class numbers. Features are stored as read, and scaled batch by batch."""

    x: Array
    y: Array
    shift: Array
    scale: Array

    def __len__(self) -> int:
        return len(self.y)

    def batch(self, rows: Array | slice) -> tuple[Array, Array]:
        x = np.asarray(self.x[rows]).astype("float32")
        x -= self.shift
        x *= self.scale
        return x, self.y[rows]


@dataclass
class Dataset:
    train: Split
    validation: Split | None
    classes: list[Any]  # the labels, in the order of the model's outputs; none if they are numbers to predict
    scaling: str  # how the features are scaled, in words

    @property
    def shape(self) -> Shape:
        return self.train.x.shape[1:]

    @classmethod
    def of(cls, train: Samples, validation: Samples | float, numbers: bool, scale: bool) -> "Dataset":
        """A fraction as `validation` holds out that much of `train`, the same samples whatever the seed."""
        convert = Samples.as_numbers if numbers else Samples.as_classes
        train = convert(train)
        if isinstance(validation, Samples):
            validation = convert(validation)
        else:
            train, validation = _hold_out(train, validation)
        if validation.x.shape[1:] != train.x.shape[1:]:
            raise DataError(
                f"{validation.source}: validation samples have shape {validation.x.shape[1:]}, "
                f"but training samples have {train.x.shape[1:]}."
            )
        if (validation.y.dtype.kind in "US") != (train.y.dtype.kind in "US"):
            raise DataError(
                f"{validation.source}: one of training and validation has text labels, and one not."
            )
        labels = np.concatenate([train.y, validation.y])
        classes = np.empty(0)
        if not numbers:
            classes, labels = np.unique(labels, return_inverse=True)
            if len(classes) < 2:
                raise DataError(
                    f"{train.source}: every sample has the same label, so there is nothing to learn."
                )
        scaling = _scaling(train.x) if scale else _UNSCALED
        training = Split(train.x, labels[: len(train)], scaling.shift, scaling.scale)
        held_out = Split(validation.x, labels[len(train) :], scaling.shift, scaling.scale)
        return cls(training, held_out if len(held_out) else None, classes.tolist(), scaling.name)

    def token(self) -> str:
        """A digest of the contents."""
        digest = hashlib.sha256()
        for split in filter(None, (self.train, self.validation)):
            x = split.x
            if isinstance(x, LazyArray):
                digest.update(f"{x.identity}{x.shape}".encode())
                x = x.rows
            for array in map(np.ascontiguousarray, (x, split.y, split.shift, split.scale)):
                digest.update(f"{array.shape}{array.dtype}".encode())
                digest.update(array.data)
        return digest.hexdigest()

    def summary(self) -> dict[str, Any]:
        """What the record keeps: enough to feed the trained weights new samples."""
        return {
            "train": len(self.train),
            "validation": len(self.validation or ()),
            "shape": list(self.shape),
            "classes": [label if isinstance(label, int | str) else str(label) for label in self.classes],
            "scaling": self.scaling,
            "shift": self.train.shift.tolist(),
            "scale": self.train.scale.tolist(),
        }


def _hold_out(samples: Samples, fraction: float) -> tuple[Samples, Samples]:
    """The samples to train on, and those to validate on."""
    held = round(len(samples) * fraction)
    if fraction and not 0 < held < len(samples):
        raise ConfigError(f"validation={fraction} cannot divide {len(samples)} samples; use 0.")
    order = np.random.default_rng(0).permutation(len(samples))
    return samples[np.sort(order[held:])], samples[np.sort(order[:held])]


class _Scaling(NamedTuple):
    """A model is given (x - shift) * scale."""

    name: str
    shift: Array
    scale: Array


_UNSCALED = _Scaling("none", np.float32(0), np.float32(1))


def _scaling(x: Array) -> _Scaling:
    """Bytes go to 0..1. Other features stay as they are if they are modest, else they are standardised."""
    zero, one = np.float32(0), np.float32(1)
    if isinstance(x, LazyArray):
        return _Scaling("divided by 255", zero, one / 255)
    if x.dtype == np.uint8:
        return _Scaling("divided by the largest value", zero, one / max(x.max(), 1))
    if max(x.max(), -x.min()) <= _MODEST:
        return _UNSCALED
    axis = 0 if x.ndim == 2 else None  # a table's columns have units of their own; an image's pixels do not
    mean = x.mean(axis, dtype="float64").astype("float32")
    spread = x.std(axis, dtype="float64").astype("float32")
    return _Scaling("standardised", mean, one / np.where(spread > 0, spread, one))
