"""Checks a training run's settings against each other, in the caller, before anything starts."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil

from labkit.comm.allreduce import ALGORITHMS
from labkit.compression.compressors import make_compressor
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.sources import load_dataset
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.registry import check_pairing, kind_of, name_of
from labkit.nn.model import Blueprint, LayerInfo
from labkit.nn.zoo import IMAGENET, IMAGENET_MODELS, MODELS
from labkit.optimizer import OPTIMIZERS
from labkit.record.checkpoint import Checkpoint
from labkit.runs.profile import Profile, is_torch_module
from labkit.runs.resume import check_fit, inherit
from labkit.runs.run import check_batch
from labkit.runtime.runtime import Runtime

_EPOCHS = 20
_PROFILE_STEPS = 10


@dataclass
class Plan:
    config: Config  # as the user gave it, with defaults filled in
    blueprint: Blueprint
    data: Dataset | None
    layers: list[LayerInfo]
    checkpoint: Checkpoint | None
    memory: tuple[float, float]  # the least bytes that a worker needs, and a server


def make_plan(settings: dict[str, Any], runtime: Runtime) -> Plan:
    old = checkpoint = data = None
    if settings.get("resume") is not None:
        settings, old, checkpoint = inherit(settings["resume"], settings)
    config = Config.of(**_with_defaults(settings))
    blueprint = _blueprint(config.model, config.loss)
    _check_exchange(config)
    check_choice("optimizer", config.optimizer, OPTIMIZERS)
    runtime.check(config)
    if isinstance(blueprint, Profile):
        _check_profile(config, blueprint, runtime)
    else:
        data = _load(config)
        check_batch(config, len(data.train))
    layers = blueprint.describe(*((data.shape, len(data.classes)) if data else ((), 0)))
    if old and checkpoint:
        check_fit(config, layers, len(data.train) if data else 0, old, checkpoint)
    memory = _memory(config, layers)
    if runtime.uses_callers_memory(real_weights=data is not None):
        needed, free = (
            config.workers * memory[0] + config.servers * memory[1],
            psutil.virtual_memory().available,
        )
        if needed > free:
            raise ConfigError(
                f"model is too large: its ranks need at least {needed / 1e9:.1f} GB, and this machine has "
                f"{free / 1e9:.1f} GB free. Use a smaller one, or a labkit.Profile on a virtual cluster."
            )
    return Plan(config, blueprint, data, layers, checkpoint, memory)


def _memory(config: Config, layers: list[LayerInfo]) -> tuple[float, float]:
    """Weights, gradients and the optimizer's state. Activations and buffers come on top."""
    parameters = sum(layer.size for layer in layers)
    replica = 2 * parameters * np.dtype(config.dtype).itemsize
    state = 4 * parameters * len(OPTIMIZERS[config.optimizer].slots)
    if config.servers:
        return replica, (replica + state) / config.servers
    return replica + state / (config.workers if config.kvstore == "zero" else 1), 0


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    settings = dict(settings)
    kvstore = settings.get("kvstore", "dist_sync")
    if not kind_of(kvstore).servers:
        settings["servers"] = 0  # so that one set of settings can be tried on every store
    elif settings.get("servers") is None:
        settings["servers"] = 1
    elif settings["servers"] == 0:
        raise ConfigError(f"servers=0 is not valid for {kvstore}: use 1 or more, or kvstore='allreduce'.")
    profile = isinstance(settings.get("model"), Profile)
    if profile:
        settings["dataset"] = None
    if all(settings.get(limit) is None for limit in ("epochs", "steps", "max_seconds")):
        settings |= {"steps": _PROFILE_STEPS} if profile else {"epochs": _EPOCHS}
    return settings


def _load(config: Config) -> Dataset:
    numbers: bool | None = False
    if config.loss is not None:
        from labkit.pytorch.module import wants_numbers

        numbers = wants_numbers(config.loss) or None
    made_for = IMAGENET if isinstance(config.model, str) and config.model in IMAGENET_MODELS else None
    options: dict[str, Any] = {"numbers": numbers, "scale": config.scale_features, "made_for": made_for}
    return load_dataset(config.dataset, config.validation, config.label, **options)


def _blueprint(model: Any, loss: Any) -> Blueprint:
    if is_torch_module(model):
        from labkit.pytorch.module import TorchBlueprint

        return TorchBlueprint(model, loss)
    if loss is not None:
        raise ConfigError("loss is for a PyTorch model; labkit's own use cross-entropy.")
    if isinstance(model, Blueprint):
        return model
    if not isinstance(model, str):
        raise ConfigError(
            f"model={model!r:.80} should be a name, a labkit.nn or PyTorch model, or a Profile."
        )
    check_choice("model", model, MODELS)
    return MODELS[model]()


def _check_exchange(config: Config) -> None:
    if not callable(config.algorithm):
        check_choice("algorithm", config.algorithm, ["auto", *ALGORITHMS])
    compressor = make_compressor(config.compression)
    check_pairing(config.kvstore, compressor, config.algorithm)
    if config.priority and not config.servers:
        raise ConfigError(
            f"priority reorders traffic to servers, and {name_of(config.kvstore)} has none: "
            "its collectives must start in the same order on every rank."
        )
    if compressor and config.dtype == "float16":
        raise ConfigError(
            "compression cannot be used with dtype='float16': its gradients travel in half precision "
            "already, and a residual would not survive a change of the loss scale."
        )


def _check_profile(config: Config, profile: Profile, runtime: Runtime) -> None:
    in_epochs = {
        "epochs": config.epochs,
        "lr_epochs": config.lr_epochs,
        "warmup_epochs": config.warmup_epochs,
    }
    for name, value in in_epochs.items():
        if value:
            raise ConfigError(f"A Profile has no dataset, so {name} means nothing; limit it with steps=.")
    if config.checkpoint_every:
        raise ConfigError("A Profile has no weights, so checkpoint_every would have nothing to save.")
    if profile.samples_per_second is None and not runtime.times_flops:
        raise ConfigError(
            f"On a real cluster {profile} needs samples_per_second=, as no GPU preset times it."
        )
