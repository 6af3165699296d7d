"""The defaults that depend on other settings."""

from typing import Any

from labkit.config.groups import ExchangeSettings, UpdateSettings
from labkit.data import arithmetic
from labkit.errors import ConfigError
from labkit.kvstore.registry import traits_of
from labkit.nn.transformer.blueprint import Transformer
from labkit.runs.profile import Profile
from labkit.runs.resume import LIMITS

_EPOCHS = 20
_PROFILE_STEPS = 10

# What `model="gpt"` brings, each unless one of these settings is given.
_FOR_GPT: list[tuple[dict[str, Any], tuple[str, ...]]] = [
    ({"optimizer": "adamw"}, ("optimizer",)),
    ({"lr": 4e-3}, ("lr",)),
    ({"wd": 0.1}, ("wd", "optimizer")),
    ({"clip_norm": 1}, ("clip_norm", "optimizer")),
    ({"warmup_epochs": 1}, ("warmup_epochs", "lr")),
    ({"kvstore": "allreduce"}, ("kvstore", "servers")),
    ({"epochs": 13}, LIMITS),
    ({"lr_epochs": 10}, (*LIMITS, "lr_epochs", "lr")),
]


def brought_by_model(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings with which a built-in model learns, where they are not the usual ones."""
    brought: dict[str, Any] = {}
    if _is_named_gpt(settings):
        given = {name for name, value in settings.items() if value is not None or name == "clip_norm"}
        for defaults, unless in _FOR_GPT:
            if given.isdisjoint(unless):
                brought |= defaults
    return brought


def with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | brought_by_model(settings)
    if any(settings.get(name, 1) != 1 for name in ("tensor_parallel", "pipeline_parallel")):
        settings.setdefault("kvstore", "allreduce")
    kvstore = settings.get("kvstore", ExchangeSettings().kvstore)
    if not traits_of(kvstore).has_servers:
        settings["servers"] = 0  # so that one set of settings can be tried on every store
    elif settings.get("servers") is None:
        settings["servers"] = 1
    elif settings["servers"] == 0:
        raise ConfigError(f"servers=0 is not valid for {kvstore}: use 1 or more, or kvstore='allreduce'.")

    has_own_rate = callable(settings.get("optimizer"))
    if settings.get("lr") is None:
        settings["lr"] = None if has_own_rate else UpdateSettings().lr
    if has_own_rate:
        settings.setdefault("momentum", 0)

    is_profile = isinstance(settings.get("model"), Profile)
    if is_profile:
        settings["dataset"] = None
    elif _is_named_gpt(settings) or isinstance(settings.get("model"), Transformer):
        settings.setdefault("dataset", arithmetic.NAME)
    if all(settings.get(limit) is None for limit in LIMITS):
        settings |= {"steps": _PROFILE_STEPS} if is_profile else {"epochs": _EPOCHS}
    return settings


def _is_named_gpt(settings: dict[str, Any]) -> bool:
    return isinstance(settings.get("model"), str) and settings["model"] == "gpt"


def in_words(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())
