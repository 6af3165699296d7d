"""The ways in which the user's data might be fed to their module, in the order in which to try them.

The first is what plain PyTorch would do. The others convert something, and only get a turn if that fails.
"""

import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from numbers import Real
from typing import Any

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data import Dataset as TorchDataset

from labkit.config.settings import Config
from labkit.data.dataset import HELD_OUT, Dataset, Form, hold_out
from labkit.data.frames import is_frame
from labkit.data.lazy import LazyArray
from labkit.data.samples import Samples
from labkit.data.sources import read_samples
from labkit.errors import ConfigError
from labkit.pytorch.datasets import Collate, Columns, Indexed, Stream
from labkit.pytorch.work import is_pytorchs

_LOSSES_FOR_NUMBERS = ("mse", "l1", "huber", "bce", "binary_cross", "poisson", "kl")  # parts of their names
_MOST_STREAMED = 100_000  # samples of a stream for validation, which is read once and kept


def wants_numbers(loss: Any) -> bool:
    """Whether this is one of PyTorch's losses that take targets as numbers, and not as classes."""
    name = getattr(loss, "__name__", type(loss).__name__).lower()  # of a function, or else of its class
    return is_pytorchs(loss) and any(part in name for part in _LOSSES_FOR_NUMBERS)


def ways_to_feed(config: Config, floats: str, only_converted: bool) -> Iterator[Callable[[], Dataset]]:
    """`floats` is the type for features. `only_converted` leaves out the ways that older runs lacked."""
    dataset = config.dataset
    is_plain = config.forward is None and config.collate is None
    if _is_for_labkit(dataset):
        if config.collate is not None:
            raise ConfigError("collate is for a dataset of your own samples, and not for a name or a file.")
    elif not (is_plain and (only_converted or _is_pair_of_arrays(dataset))):
        if not _is_for_labkit(config.validation):
            yield partial(_as_it_is, config)
        if not (is_plain and isinstance(dataset, TorchDataset) and not _is_stream(dataset)):
            return
    train, validation = read_samples(dataset, config.validation, config.label)
    for form in _forms(config, train, floats, only_converted):
        yield partial(Dataset.of, train, validation, form)


def _forms(config: Config, train: Samples, floats: str, only_converted: bool) -> Iterator[Form]:
    labels: list[Any] = ["classes"]
    has_own_loss = config.loss is not None or config.forward is not None
    if wants_numbers(config.loss) or (
        train.y.dtype.kind == "f" and (has_own_loss or train.y.shape[1:] > (1,))
    ):
        labels = ["numbers" if config.loss is None or wants_numbers(config.loss) else "any numbers"]
        if train.y.dtype.kind not in "biuf":
            labels = ["two classes"]
    elif train.y.dtype.kind in "iu" and not only_converted:
        has_odd_classes = _is_for_labkit(config.dataset) and train.y.min() < 0  # such as a file's -1 and 1
        labels = ["classes"] if has_odd_classes else ["as given", "classes"]

    is_dataset = isinstance(config.dataset, TorchDataset)
    features = [Form(dtype=floats, scale=config.scale_features and not is_dataset)]
    if not (only_converted or isinstance(train.x, LazyArray)) and _are_whole(train.x):
        ids = Form(dtype="int64", scale=False)
        if _is_for_labkit(config.dataset) or train.x.dtype.kind == "f":
            features = [*features, ids]
        else:
            features = [Form(dtype=train.x.dtype.name, scale=False), *features, ids]
    for form in features:
        for kind in labels:
            yield form._replace(labels=kind)


def _are_whole(x: Any) -> bool:
    return x.dtype.kind != "f" or bool((x[:1024] % 1 == 0).all() and (x % 1 == 0).all())


def _is_for_labkit(source: Any) -> bool:
    return isinstance(source, str | os.PathLike) or is_frame(source)


def _is_pair_of_arrays(source: Any) -> bool:
    return (
        isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], Mapping | tuple)
    )


def _is_stream(source: Any) -> bool:
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    return isinstance(source, IterableDataset) or (hasattr(source, "__iter__") and not is_indexed)


def _as_it_is(config: Config) -> Dataset:
    source, validation = config.dataset, config.validation
    if isinstance(source, Mapping) and "train" in source:  # Hugging Face's DatasetDict
        if validation is None:
            validation = next((source[name] for name in ("validation", "test") if name in source), None)
        source = source["train"]
    source = readable("dataset", source)
    is_fraction = validation is None or isinstance(validation, Real)
    held_out = None if is_fraction else _whole("validation", validation, config.collate)

    if _is_stream(source):
        _check_stream(config, has_fraction=is_fraction and bool(validation))
        return Dataset(Stream(source, config.collate), held_out, classes=[])
    fraction = HELD_OUT if validation is None else validation
    if not (is_fraction and fraction):
        return Dataset(Indexed(source, None, config.collate), held_out, classes=[])
    kept, held = hold_out(len(source), fraction)
    return Dataset(Indexed(source, kept, config.collate), Indexed(source, held, config.collate), classes=[])


def readable(setting: str, source: Any) -> Any:
    """Something with a length and an index, or a stream."""
    if isinstance(source, DataLoader):
        raise ConfigError(
            f"{setting}: labkit deals out the batches itself, so in place of a DataLoader give "
            f"{setting}=loader.dataset, collate=loader.collate_fn and batch_size=."
        )
    if inspect.isgenerator(source):
        raise ConfigError(
            f"{setting}: a generator can be read only once; make it an IterableDataset's __iter__."
        )
    if isinstance(source, Mapping | tuple):
        source = Columns(source)
    if not hasattr(source, "__iter__") and not (
        hasattr(source, "__getitem__") and hasattr(source, "__len__")
    ):
        raise ConfigError(f"{setting} should be a name, a path, arrays, samples with a length, or a stream.")
    if not _is_stream(source) and not len(source):
        raise ConfigError(f"{setting} has no samples.")
    return source


def _whole(setting: str, source: Any, collate: Collate | None) -> Indexed:
    source = readable(setting, source)
    if _is_stream(source):
        source = Stream(source, collate).first(_MOST_STREAMED + 1)
        if len(source) > _MOST_STREAMED:
            raise ConfigError(f"{setting}: a stream for it may have at most {_MOST_STREAMED:,} samples.")
    return Indexed(source, None, collate)


def _check_stream(config: Config, has_fraction: bool) -> None:
    if has_fraction:
        raise ConfigError("validation: a fraction cannot be held out of a stream; give a dataset, or 0.")
    if config.warmup_epochs or callable(config.lr) or any(epoch % 1 for epoch in config.lr_epochs):
        raise ConfigError(
            "A stream's epochs have no known length, so warmup_epochs, lr_epochs and a function as lr "
            "cannot go by their fractions. Give an optimizer with a scheduler."
        )
