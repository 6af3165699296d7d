"""From the `dataset` and `validation` settings to a `Dataset`."""

import os
from collections.abc import Callable
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from labkit.data.dataset import Dataset, Samples
from labkit.data.idx import read_idx_folder
from labkit.errors import ConfigError, DataError, did_you_mean

_HELD_OUT = 0.2  # of a set with no test part of its own


def digits() -> Samples:
    """1,797 handwritten digits of 8 x 8 pixels, each pixel from 0 to 16.

    The test part of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (1998),
    from the UCI Machine Learning Repository, under CC BY 4.0, as scikit-learn distributes it.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), "uint8", delimiter=",")
    return Samples("digits", table[:, :64].reshape(-1, 8, 8), table[:, 64])


def dummy() -> Samples:
    """Noise in the shape of MNIST, for timing. Each class has one brighter row, so the loss does fall."""
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 128, (10_240, 28, 28), "uint8"), rng.integers(0, 10, 10_240)
    x[np.arange(len(y)), y] += 128
    return Samples("dummy", x, y)


DATASETS: dict[str, Callable[[], Samples]] = {"digits": digits, "dummy": dummy}


def load_dataset(dataset: Any, validation: Any = None) -> Dataset:
    train, test = _read("dataset", dataset)
    if validation is None:
        return Dataset.of(train, test or _HELD_OUT)
    if isinstance(validation, Real):
        if not 0 <= float(validation) < 1:
            raise ConfigError(f"validation={validation} is not valid: a fraction is at least 0 and below 1.")
        return Dataset.of(train, float(validation))
    whole, test = _read("validation", validation)
    return Dataset.of(train, test or whole)


def _read(setting: str, source: Any) -> tuple[Samples, Samples | None]:
    if isinstance(source, tuple | list) and len(source) == 2:
        return Samples.checked(setting, *source), None
    if not isinstance(source, str | os.PathLike) or source == "":
        raise ConfigError(f"{setting} should be a name ({', '.join(DATASETS)}), a path, or a pair (X, y).")
    if source in DATASETS:
        return DATASETS[source](), None
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return read_idx_folder(path)
        if path.exists():
            raise DataError(f"{path} is a file; give the folder that holds the IDX files.")
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    if len(path.parts) > 1 or path.suffix:
        raise DataError(f"{path} does not exist.")
    hint = did_you_mean(source, DATASETS)
    raise ConfigError(
        f"{setting}={str(source)!r} is neither a folder nor one of {', '.join(DATASETS)}.{hint}"
    )
