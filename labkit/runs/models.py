"""From the setting `model` to a blueprint."""

import sys
from typing import Any

from labkit.config.groups import ModelSettings
from labkit.config.transformers import PRESETS
from labkit.errors import ConfigError, check_choice
from labkit.nn.model import Blueprint
from labkit.nn.sizes_only import SizesOnlyBlueprint
from labkit.nn.transformer.blueprint import Transformer
from labkit.nn.zoo import MODELS


def is_torch_module(model: Any) -> bool:
    """PyTorch is never imported just to ask."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def blueprint_of(settings: ModelSettings) -> Blueprint:
    """Of any model but a PyTorch module."""
    model = settings.model
    if isinstance(model, Blueprint):
        return model
    if not isinstance(model, str):
        raise ConfigError(
            f"model={model!r:.80} should be a name, a labkit.nn or PyTorch model, or a Profile."
        )
    if model in PRESETS or model.endswith(".json"):
        raise ConfigError(
            f"model={model!r} gives only sizes. Time it with labkit.Profile({model!r}), or with --profile."
        )
    check_choice("model", model, MODELS)
    return MODELS[model]()


def transformer_of(blueprint: Blueprint) -> Transformer | None:
    """Whether it has values or is a `Profile`."""
    if isinstance(blueprint, SizesOnlyBlueprint):
        return blueprint._transformer
    return blueprint if isinstance(blueprint, Transformer) else None
