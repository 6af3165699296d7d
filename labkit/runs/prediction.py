"""`Run.predict`: the trained model on new samples, which get the same treatment as those it learnt from."""

import math
from typing import Any

import numpy as np

from labkit.config.groups import ModelSettings
from labkit.config.settings import Config
from labkit.data.dataset import scaled
from labkit.data.sources import is_torch_dataset
from labkit.data.tables import features_of
from labkit.device import Array
from labkit.errors import ConfigError, DataError, RunError
from labkit.nn.block_model import BlockModel
from labkit.nn.model import Blueprint
from labkit.runs.handle import RunHandle
from labkit.runs.models import blueprint_of, is_torch_module


def predict(run: RunHandle, samples: Any, model: Any, collate: Any, as_scores: bool) -> Array:
    info, config = run._record.info, run.config
    if not isinstance(config, Config) or "shape" not in info.data:
        raise ConfigError("predict is for a run that has trained a model on data.")
    if info.transformer:
        raise ConfigError("predict is for classifiers and PyTorch modules. A transformer has run.generate().")
    weights = final_weights(run)
    model = _given_again(run, "model", model)
    data = info.data

    batches: Any
    if data["shape"] and is_torch_dataset(samples):
        samples = [np.asarray(samples[row][0]) for row in range(len(samples))]
    if data["shape"]:
        x = scaled(_features(samples, data), *_scaling(data))
        batches = (x[start : start + config.batch_size] for start in range(0, len(x), config.batch_size))
    else:
        from labkit.pytorch.trained import batches_of

        is_array = hasattr(samples, "dtype")
        batches = batches_of(
            samples, None if is_array else _given_again(run, "collate", collate), config.batch_size
        )

    if is_torch_module(model):
        from labkit.pytorch.trained import outputs_of

        outputs = outputs_of(model, weights, info.pytorch, batches)
    else:
        trained = with_weights(blueprint_of(ModelSettings(model=model)), weights, data)
        outputs = [trained.predict(batch) for batch in batches]
    return _joined(outputs) if as_scores else _as_labels(_joined(outputs), data["classes"])


def final_weights(run: RunHandle) -> dict[str, Array]:
    if run._record.info.live or not run._record.weights:
        raise RunError(f"The run is {run.status}, and has no weights to predict with. Call run.wait() first.")
    return run._record.weights


def _given_again(run: RunHandle, name: str, given: Any) -> Any:
    if given is None and run._driver is None and name in run._record.info.described:
        raise ConfigError(f"predict: a saved run holds no code, so give {name}= again.")
    return getattr(run.config, name) if given is None else given


def _scaling(data: dict[str, Any]) -> tuple[str, Array, Array]:
    return data.get("dtype") or "float32", np.float32(data["shift"]), np.float32(data["scale"])


def _features(samples: Any, data: dict[str, Any]) -> Array:
    if data.get("encoding"):
        return features_of(samples, data["encoding"])
    shape = tuple(data["shape"])
    try:
        x = np.asarray(samples)
        is_finite = np.isfinite(x).all()
    except (TypeError, ValueError) as error:
        raise DataError(
            f"predict takes an array of samples of shape {shape}, with no labels ({error})."
        ) from None
    if not is_finite:
        raise DataError("predict: a feature is NaN or infinite.")
    if (
        x.ndim
        and len(x)
        and _without_ones(x.shape[1:]) in (_without_ones(shape), _without_ones([math.prod(shape)]))
    ):
        return x.reshape(len(x), *shape)
    is_ids = np.dtype(data.get("dtype") or "float32").kind != "f"
    if is_ids and x.ndim == len(shape) + 1 and len(x):  # sequences may have another length
        return x
    raise DataError(
        f"predict takes one or more samples of shape {shape}, and got an array of shape {x.shape}."
    )


def _without_ones(shape: Any) -> list[int]:
    return [length for length in shape if length != 1]


def with_weights(blueprint: Blueprint, weights: dict[str, Array], data: dict[str, Any]) -> BlockModel:
    built = blueprint.build(tuple(data["shape"]), len(data["classes"]), np.empty, "float32", 0)
    assert isinstance(built, BlockModel)
    ours = dict(built.export())
    if {name: x.shape for name, x in ours.items()} != {name: x.shape for name, x in weights.items()}:
        raise ConfigError("predict: the parameters of this model are not those of the run's.")
    for name, values in ours.items():
        values[...] = weights[name]
    return built


def _joined(outputs: list[Array]) -> Array:
    """Batches that were padded to different lengths give an array of each sample's own array."""
    if len({batch.shape[1:] for batch in outputs}) == 1:
        return np.concatenate([np.atleast_1d(batch) for batch in outputs])
    return np.fromiter((row for batch in outputs for row in batch), object)


def _as_labels(outputs: Array, classes: list[Any]) -> Array:
    if not classes or outputs.ndim != 2 or outputs.shape[1] < len(classes):
        return outputs
    return np.array(classes)[outputs[:, : len(classes)].argmax(axis=1)]
