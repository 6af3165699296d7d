"""From the `dataset` and `validation` settings to a `Dataset`."""

import os
import secrets
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from labkit.data.archives import cifar_files, read_cifar, read_npz
from labkit.data.dataset import HELD_OUT, Dataset, Form
from labkit.data.downloads import PUBLISHED, locate
from labkit.data.frames import is_frame
from labkit.data.idx import idx_files, read_idx_file, read_idx_folder
from labkit.data.images import read_image_folder, visible
from labkit.data.lazy import LazyArray
from labkit.data.recordio import read_recordio
from labkit.data.samples import Parts, Samples
from labkit.data.tables import TABLE_SUFFIXES, read_frame, read_table
from labkit.device import Array, Shape
from labkit.errors import ConfigError, DataError, did_you_mean

_DUMMY_SAMPLES = 10_240
_DUMMY_HELD_OUT = 32  # for a large model


def digits() -> Samples:
    """1,797 handwritten digits of 8 x 8 pixels, each pixel from 0 to 16.

    The test part of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (1998),
    from the UCI Machine Learning Repository, under CC BY 4.0, as scikit-learn distributes it.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), "uint8", delimiter=",")
    return Samples("digits", table[:, :64].reshape(-1, 1, 8, 8), table[:, 64])


def dummy() -> Samples:
    """Noise in the shape of MNIST, for timing. Each class has one brighter row, so the loss does fall."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 128, (_DUMMY_SAMPLES, 1, 28, 28), "uint8")
    y = rng.integers(0, 10, _DUMMY_SAMPLES)
    x[np.arange(len(y)), 0, y] += 128
    return Samples("dummy", x, y)


def _noise(shape: Shape, index: int) -> Array:
    return np.random.default_rng(index).integers(0, 256, shape, "uint8")


def large_dummy(shape: Shape, classes: int) -> Parts:
    """Noise for a large model, made as it is needed, with few enough held out to be scored quickly."""
    x = LazyArray(partial(_noise, shape), _DUMMY_SAMPLES + _DUMMY_HELD_OUT, shape, "uint8", f"noise {shape}")
    whole = Samples("dummy", x, np.arange(len(x)) % classes)
    return Parts(whole[:_DUMMY_SAMPLES], whole[_DUMMY_SAMPLES:])


_EMBEDDED: dict[str, Callable[[], Samples]] = {"digits": digits, "dummy": dummy}
DATASETS = (*_EMBEDDED, *PUBLISHED)


def load_dataset(
    dataset: Any,
    validation: Any = None,
    label: str | int | None = None,
    *,
    scale: bool = True,
    made_for: tuple[Shape, int] | None = None,
) -> Dataset:
    """Find, read and split the data that the settings `dataset`, `validation` and `label` name.

    `made_for` is a model's own shape of sample and number of classes, which "dummy" follows.
    """
    form = Form(scale=scale and not is_torch_dataset(dataset))
    return Dataset.of(*read_samples(dataset, validation, label, made_for), form)


def read_samples(
    dataset: Any, validation: Any, label: str | int | None, made_for: tuple[Shape, int] | None = None
) -> tuple[Samples, Samples | float]:
    """Those to train on; and those to validate on, or the fraction to hold out."""
    if made_for and isinstance(dataset, str) and dataset == "dummy":
        train, test = large_dummy(*made_for)
    else:
        train, test = _read("dataset", dataset, label, like=None)
    if validation is None:
        return train, test or HELD_OUT
    if isinstance(validation, Real):
        return train, float(validation)
    whole, test = _read("validation", validation, label, like=train)
    return train, test or whole


def _read(setting: str, source: Any, label: str | int | None, like: Samples | None) -> Parts:
    """Validation samples are read `like` the training samples."""
    if isinstance(source, tuple | list) and len(source) == 2:
        return Parts(Samples.checked(setting, *source))
    if is_frame(source):
        return Parts(read_frame(source, label, like.encoding if like else None))
    if is_torch_dataset(source):
        return Parts(_from_torch(setting, source))
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ConfigError(
            f"{setting} should be a name, a path, a pair (X, y), a DataFrame or a PyTorch Dataset."
        )
    if source in _EMBEDDED:
        return Parts(_EMBEDDED[source]())
    path = locate(source) if source in PUBLISHED else Path(source).expanduser()
    try:
        if path.exists():
            return _from_folder(path, _shape_of(like)) if path.is_dir() else _from_file(path, label, like)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from None
    if len(path.parts) > 1 or path.suffix:
        raise DataError(f"{path} does not exist.")
    hint = did_you_mean(source, DATASETS)
    raise ConfigError(f"{setting}={str(source)!r} is neither a path nor one of {', '.join(DATASETS)}.{hint}")


def _from_folder(folder: Path, shape: Shape | None) -> Parts:
    if idx_files(folder):
        return read_idx_folder(folder)
    if cifar_files(folder):
        return read_cifar(folder)
    inside = {entry.name.lower(): entry for entry in visible(folder) if entry.is_dir()}
    tests = [inside[name] for name in ("val", "valid", "validation", "test") if name in inside]
    if "train" in inside and (tests or len(inside) == 1):  # and not a class of that name, beside "car"
        train = read_image_folder(inside["train"], shape)
        test = read_image_folder(tests[0], train.x.shape[1:]) if tests else None
        return Parts(train, test)
    return Parts(read_image_folder(folder, shape))


def _shape_of(samples: Samples | None) -> Shape | None:
    return samples.x.shape[1:] if samples else None


def _from_file(file: Path, label: str | int | None, like: Samples | None) -> Parts:
    name = file.name.lower()
    if name.endswith(TABLE_SUFFIXES):
        return Parts(read_table(file, label, like.encoding if like else None))
    if name.endswith(".npz"):
        return read_npz(file)
    if name.endswith(".rec"):
        return Parts(read_recordio(file, _shape_of(like)))
    if name.endswith((".bin", ".tar.gz", ".tgz", ".tar")):
        return read_cifar(file)
    if samples := read_idx_file(file):
        return Parts(samples)
    raise DataError(f"{file} is of no kind that labkit reads: .csv, .tsv, .npz, .rec, IDX, or CIFAR's .bin.")


def is_torch_dataset(source: Any) -> bool:
    """By its classes' names, because PyTorch need not be installed."""
    return any(
        kind.__name__ == "Dataset" and kind.__module__.startswith("torch") for kind in type(source).__mro__
    )


def _features(dataset: Any, index: int) -> Array:
    return np.asarray(dataset[index][0])


def _from_torch(setting: str, dataset: Any) -> Samples:
    """Workers index it afresh at every use, so that random transforms stay random."""
    try:
        first = np.asarray(dataset[0][0])
        labels = np.array([np.asarray(dataset[index][1]) for index in range(len(dataset))])
    except (TypeError, LookupError, ValueError, NotImplementedError) as error:
        raise DataError(
            f"{setting} needs a length, and (features, label) at each index ({error!r})."
        ) from error
    x = LazyArray(partial(_features, dataset), len(labels), first.shape, "float32", secrets.token_hex())
    return Samples.checked(setting, x, labels)
