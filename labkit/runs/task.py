"""What a run trains: its model, sized to its data, and who makes the updates."""

from dataclasses import dataclass, field
from typing import Any

from labkit.config.groups import ModelSettings
from labkit.config.settings import Config
from labkit.data.dataset import Dataset
from labkit.data.sources import load_dataset
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.registry import traits_of
from labkit.nn.model import Blueprint, LayerInfo
from labkit.nn.zoo import IMAGENET, IMAGENET_MODELS
from labkit.optimizer import OPTIMIZERS, SGD
from labkit.runs.models import blueprint_of, is_torch_module
from labkit.runs.profile import Profile
from labkit.runs.resume import EarlierRun
from labkit.runtime.runtime import Runtime


@dataclass
class Task:
    blueprint: Blueprint
    data: Dataset | None  # a `Profile` has none
    layers: list[LayerInfo]
    dtype: str  # of the flat weights
    slots: int  # the arrays of their size in the optimizer's state
    has_memory: bool  # whether an update depends on that state
    has_own_optimizer: bool = False
    for_workers: dict[str, Any] = field(default_factory=dict)  # settings that they get in place of the user's
    pytorch: dict[str, Any] = field(default_factory=dict)  # as in `RunInfo`


def task_of(config: Config, runtime: Runtime, earlier: EarlierRun | None) -> Task:
    if isinstance(config.optimizer, str):
        check_choice("optimizer", config.optimizer, OPTIMIZERS)
    if is_torch_module(config.model):
        return _pytorch_task(config, earlier)
    blueprint = blueprint_of(ModelSettings.within(config))
    _check_nothing_for_pytorch(config)
    if isinstance(blueprint, Profile):
        _check_profile(config, blueprint, runtime)
        return Task(blueprint, None, blueprint.describe((), 0), config.dtype, *_state_of_rule(config))
    for_imagenet = isinstance(config.model, str) and config.model in IMAGENET_MODELS
    data = load_dataset(
        config.dataset,
        config.validation,
        config.label,
        scale=config.scale_features,
        made_for=IMAGENET if for_imagenet else None,
    )
    layers = blueprint.describe(data.shape, len(data.classes))
    return Task(blueprint, data, layers, config.dtype, *_state_of_rule(config))


def _state_of_rule(config: Config) -> tuple[int, bool]:
    rule = OPTIMIZERS[config.optimizer]
    return len(rule.slots), not (issubclass(rule, SGD) and config.momentum == 0)


def _pytorch_task(config: Config, earlier: EarlierRun | None) -> Task:
    from labkit.pytorch.optimizers import NAMED
    from labkit.pytorch.preparation import prepare

    is_named = isinstance(config.optimizer, str)
    # A user's strategy may update any slice of a bucket, which only labkit's own rules can.
    suits_store = isinstance(config.kvstore, str)
    if earlier and earlier.had_optimizer(config.optimizer):  # then its state decides
        suits_store = earlier.had_own_optimizer
    by_pytorch = not is_named or (config.optimizer in NAMED and config.dtype != "float16" and suits_store)

    only_converted = earlier is not None and earlier.converted_all_data
    prepared = prepare(config, traits_of(config.kvstore), by_pytorch, only_converted)
    blueprint = prepared.blueprint
    slots, has_memory = _state_of_rule(config) if is_named else (blueprint.slots, True)
    blueprint.slots = slots
    for_workers: dict[str, Any] = {
        "callbacks": (),
        "forward": None,
        "collate": None,
    }  # they go with the module
    if not is_named:
        for_workers |= {"optimizer": None, "lr": prepared.base_rate if config.lr is None else config.lr}
    has_memory |= bool(blueprint.recipe.hooks_need_sum)
    return Task(
        blueprint,
        prepared.data,
        blueprint.layers,
        blueprint.dtype,
        slots,
        has_memory,
        by_pytorch,
        for_workers,
        prepared.facts,
    )


def _check_nothing_for_pytorch(config: Config) -> None:
    if config.loss is not None:
        raise ConfigError("loss is for a PyTorch model; labkit's own use cross-entropy.")
    given = {
        "forward": config.forward is not None,
        "collate": config.collate is not None,
        "dtype='bfloat16'": config.dtype == "bfloat16",
    }
    for name, is_given in given.items():
        if is_given:
            raise ConfigError(f"{name} is for a PyTorch model.")
    if not isinstance(config.optimizer, str):
        raise ConfigError(
            f"optimizer should be one of {', '.join(OPTIMIZERS)}, unless the model is PyTorch's."
        )


def _check_profile(config: Config, profile: Profile, runtime: Runtime) -> None:
    for name in "epochs", "lr_epochs", "warmup_epochs":
        if getattr(config, name):
            raise ConfigError(f"A Profile has no dataset, so {name} means nothing; limit it with steps=.")
    if profile.samples_per_second is None and not runtime.times_flops:
        raise ConfigError(
            f"On a real cluster {profile} needs samples_per_second=, as no GPU preset times it."
        )
