"""A run's data, ready to train on: split in two, with classes numbered and features scaled."""

import hashlib
import secrets
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from labkit.data.encoding import Encoding
from labkit.data.lazy import LazyArray
from labkit.data.samples import Samples
from labkit.data.split import Split
from labkit.device import Array, Shape
from labkit.errors import ConfigError, DataError

HELD_OUT = 0.2  # of a set with no test part of its own
_MODEST = 8.0  # features no larger than this train well as they are


class Form(NamedTuple):
    """In which a model is to get samples."""

    # "as given" is for whole numbers; "two classes" become 0.0 and 1.0; "any numbers" may be NaN.
    labels: Literal["classes", "as given", "two classes", "numbers", "any numbers"] = "classes"
    dtype: str = "float32"  # of the features
    scale: bool = True


@dataclass
class Arrays(Split):
    """Features are stored as read, and scaled batch by batch."""

    x: Array
    y: Array
    dtype: str
    shift: Array
    scale: Array

    def __post_init__(self) -> None:
        self.is_held = not isinstance(self.x, LazyArray)

    def __len__(self) -> int:
        return len(self.y)

    @property
    def length(self) -> int:
        return len(self.y)

    def batch(self, rows: Array | slice, entropy: tuple[int, ...] = (0,)) -> tuple[Array, Array]:
        return scaled(self.x[rows], self.dtype, self.shift, self.scale), self.y[rows]

    def identity(self) -> str:
        digest = hashlib.sha256(self.dtype.encode())
        x = self.x
        if isinstance(x, LazyArray):
            digest.update(f"{x.identity}{x.shape}".encode())
            x = x.rows
        for array in map(np.ascontiguousarray, (x, self.y, self.shift, self.scale)):
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(array.data)
        return digest.hexdigest()


def scaled(features: Array, dtype: str, shift: Array, scale: Array) -> Array:
    x = np.asarray(features).astype(dtype)
    if x.dtype.kind == "f":
        x -= shift
        x *= scale
    return x


@dataclass
class Dataset:
    train: Split
    validation: Split | None
    classes: list[Any]  # the labels, in the order of the model's outputs; none if it is no classifier
    scaling: str = "none"  # how the features are scaled, in words
    encoding: dict[str, Any] | None = None  # as in `Samples`
    notes: list[str] = field(default_factory=list)  # what was guessed or changed, in sentences
    vocab: int = 0  # how many different tokens there can be; 0 if the samples are not tokens
    is_text: bool = False  # the tokens are the bytes of UTF-8 text

    @property
    def shape(self) -> Shape:
        """Of one sample's features, if they are an array."""
        return self.train.x.shape[1:] if isinstance(self.train, Arrays) else ()

    @classmethod
    def of(cls, train: Samples, validation: Samples | float, form: Form) -> "Dataset":
        """A fraction as `validation` holds out that much of `train`."""
        notes = list(train.notes)
        train = _converted(train, form)
        if isinstance(validation, Samples):
            validation = _converted(validation, form)
            notes += [f"For validation: {note}" for note in validation.notes]
        else:
            kept, held = hold_out(len(train), validation)
            train, validation = train[kept], train[held]
        _check_alike(train, validation)
        labels = np.concatenate([train.y, validation.y])
        classes = np.empty(0)
        if form.labels in ("classes", "two classes"):
            classes, labels = np.unique(labels, return_inverse=True)
            if len(classes) < 2:
                raise DataError(
                    f"{train.source}: every sample has the same label, so there is nothing to learn."
                )
        if form.labels == "two classes":
            if len(classes) != 2:
                raise DataError(f"{train.source}: this loss needs targets that are numbers, or two classes.")
            labels = labels.astype(form.dtype)
            notes.append(
                f"The loss gets 0 for {classes[0].item()!r:.40} and 1 for {classes[1].item()!r:.40}."
            )
        scaling = _scaling(train.x, train.encoding) if form.scale else _UNSCALED
        training = Arrays(train.x, labels[: len(train)], form.dtype, scaling.shift, scaling.scale)
        held_out = Arrays(validation.x, labels[len(train) :], form.dtype, scaling.shift, scaling.scale)
        return cls(
            training,
            held_out if len(held_out) else None,
            classes.tolist(),
            scaling.name,
            train.encoding,
            notes,
        )

    def unscaled(self) -> "Dataset":
        def plain(split: Any) -> Any:
            return split and replace(split, shift=_UNSCALED.shift, scale=_UNSCALED.scale)

        return replace(self, train=plain(self.train), validation=plain(self.validation), scaling="none")

    def token(self) -> str:
        """Equal only for equal contents."""
        identities = [split.identity() for split in (self.train, self.validation) if split is not None]
        if None in identities:
            return secrets.token_hex()
        return hashlib.sha256(f"{identities}{self.classes}{self.vocab}{self.is_text}".encode()).hexdigest()

    def summary(self) -> dict[str, Any]:
        """What the record keeps: enough to feed the trained weights new samples."""
        arrays = self.train if isinstance(self.train, Arrays) else None
        return {
            "train": self.train.length,
            "validation": 0 if self.validation is None else self.validation.length,
            "shape": list(self.shape),
            "classes": [label if isinstance(label, int | str) else str(label) for label in self.classes],
            "scaling": self.scaling,
            "shift": arrays.shift.tolist() if arrays else 0,
            "scale": arrays.scale.tolist() if arrays else 1,
            "dtype": arrays.dtype if arrays else None,
            "encoding": self.encoding,
            "vocab": self.vocab,
            "is_text": self.is_text,
            "notes": self.notes,
        }


def hold_out(length: int, fraction: float) -> tuple[Array, Array]:
    """The rows to train on, and those to validate on, which are the same whatever the seed."""
    if not 0 <= fraction < 1:
        raise ConfigError(f"validation={fraction} is not valid: a fraction is at least 0 and below 1.")
    held = round(length * fraction)
    if fraction and not 0 < held < length:
        raise ConfigError(f"validation={fraction} cannot divide {length} samples; use 0.")
    order = np.random.default_rng(0).permutation(length)
    return np.sort(order[held:]), np.sort(order[:held])


def _converted(samples: Samples, form: Form) -> Samples:
    samples = samples.with_features_as(form.dtype)
    if form.labels in ("classes", "two classes"):
        return samples.as_classes()
    if form.labels == "as given":
        return samples.as_numbers("int64")
    return samples.as_numbers(
        "float64" if form.dtype == "float64" else "float32", form.labels == "any numbers"
    )


def _check_alike(train: Samples, validation: Samples) -> None:
    if validation.x.shape[1:] != train.x.shape[1:]:
        raise DataError(
            f"{validation.source}: validation samples have shape {validation.x.shape[1:]}, "
            f"but training samples have {train.x.shape[1:]}."
        )
    if (validation.y.dtype.kind in "US") != (train.y.dtype.kind in "US"):
        raise DataError(f"{validation.source}: one of training and validation has text labels, and one not.")
    if validation.y.shape[1:] != train.y.shape[1:]:
        raise DataError(f"{validation.source}: its labels have another shape than those for training.")


class _Scaling(NamedTuple):
    """A model is given (x - shift) * scale."""

    name: str
    shift: Array
    scale: Array


_UNSCALED = _Scaling("none", np.float32(0), np.float32(1))


def _scaling(x: Array, encoding: dict[str, Any] | None) -> _Scaling:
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
    if encoding:  # a rare category's 1 would become a very large number
        is_one_hot = Encoding.from_json(encoding).is_one_hot()
        mean[is_one_hot], spread[is_one_hot] = 0, 1
    return _Scaling("standardised", mean, one / np.where(spread > 0, spread, one))
