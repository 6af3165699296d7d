"""The settings of a run. docs/settings.md gives the meaning of each.

Names that a higher floor defines (stores, models, optimizers) are checked when the run is planned.
"""

import math
from numbers import Real
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import Field, TypeAdapter, field_validator, model_validator

from labkit.config.straggler import Straggler
from labkit.config.validated import Count, Fraction, Index, NonNegative, Positive, Validated
from labkit.errors import ConfigError

LIVE_SETTINGS = ("lr", "batch_size", "global_batch_size", "stragglers")
_LONGEST = 4096  # items of a list that is saved as it is
_RATE: TypeAdapter[float] = TypeAdapter(NonNegative)


class Deployment(Validated):
    """Who runs where: all that a runtime needs to know, and all that `spmd` takes."""

    workers: Count = 2
    servers: Index = 0
    colocate: Literal["auto", True, False] = "auto"
    rank_order: tuple[Index, ...] | None = None
    device: Literal["auto", "cpu", "gpu"] = "auto"
    transport: Literal["auto", "shm", "tcp", "nccl", "mpi"] = "auto"
    timeout: Positive = 60.0
    queue_timeout: NonNegative = 600.0
    stragglers: tuple[Straggler, ...] = ()
    seed: Index = 0
    name: str | None = Field(default=None, min_length=1, max_length=100)

    @field_validator("stragglers", mode="before")
    @classmethod
    def _none_one_or_many(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, Straggler | dict) else value

    @model_validator(mode="after")
    def _ranks_exist(self) -> Self:
        for straggler in self.stragglers:
            role, count = "worker", self.workers
            if straggler.phase == "update" and self.servers:
                role, count = "server", self.servers
            if straggler.rank >= count:
                raise ConfigError(
                    f"stragglers: there is no {role} {straggler.rank}; choose a rank from 0 to {count - 1}."
                )
        if self.transport == "nccl" and self.device == "cpu":
            raise ConfigError('transport="nccl" joins GPUs, so it cannot be used with device="cpu".')
        if self.rank_order is not None and sorted(self.rank_order) != list(range(self.workers)):
            raise ConfigError(f"rank_order must list each rank from 0 to {self.workers - 1} once.")
        return self

    def to_json(self) -> dict[str, Any]:
        """The settings as plain data. Arrays, functions and models become short descriptions."""
        return {name: to_plain(value) for name, value in self}

    def described(self) -> list[str]:
        """The settings of which `to_json` keeps only a description."""
        return [name for name, value in self if not _is_plain(value)]

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Settings as saved. They are not checked again, so that an old run always opens."""
        settings: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in saved.items()}
        settings["stragglers"] = tuple(Straggler.model_construct(**s) for s in saved["stragglers"])
        return cls.model_construct(**settings)


class Config(Deployment):
    """The settings of a training run."""

    model: Any = "mlp"
    loss: Any = None
    dataset: Any = "digits"
    label: str | int | None = None
    scale_features: bool = True
    validation: Any = None
    top_k: Count = 5

    kvstore: Any = "dist_sync"
    placement: Literal["balanced", "hashed"] = "balanced"
    max_lag: Index = 2
    local_steps: Count = 4
    async_scale: Literal["global", "local"] = "global"

    batch_size: Count = 32
    global_batch_size: Count = 64
    accumulate: Count = 1

    optimizer: str = "sgd"
    lr: Any = 0.03
    momentum: Fraction = 0.9
    lamda: NonNegative = 0.04
    wd: NonNegative = 0.0
    clip_norm: Positive | None = None
    lr_epochs: tuple[Positive, ...] = ()
    lr_factor: Positive = 0.1
    warmup_epochs: NonNegative = 0.0
    lr_scaling: Literal["linear", "sqrt"] | None = None

    epochs: Count | None = None
    steps: Count | None = None
    max_seconds: Positive | None = None

    checkpoint_every: Count | None = None
    resume: str | None = None  # the folder of the run that this one continues

    overlap: bool = True
    priority: bool = False
    bucket_mb: NonNegative = 25.0
    algorithm: Any = "auto"
    compression: Any = None
    dtype: Literal["float32", "float16"] = "float32"

    @field_validator("lr")
    @classmethod
    def _rate_or_function(cls, value: Any) -> Any:
        try:
            return value if callable(value) else _RATE.validate_python(value)
        except ValueError:
            raise ValueError("it should be a number from 0 up, or a function of the epoch") from None

    @field_validator("lr_epochs", mode="before")
    @classmethod
    def _none_one_or_many_epochs(cls, value: Any) -> Any:
        return () if value is None else (value,) if isinstance(value, int | float) else value

    @classmethod
    def of(cls, **settings: Any) -> "Config":
        """Check the settings, and work out whichever of the local and the global batch was not given."""
        for name in ("batch_size", "global_batch_size"):
            if settings.get(name) is None:
                settings.pop(name, None)
        config = cls(**settings)
        passes = config.workers * config.accumulate
        if "global_batch_size" not in settings:
            return config.model_copy(update={"global_batch_size": config.batch_size * passes})
        if config.global_batch_size < passes:
            raise ConfigError(
                f"global_batch_size={config.global_batch_size} leaves some workers with no sample; "
                f"make it at least {passes}."
            )
        local = math.ceil(config.global_batch_size / passes)
        if "batch_size" in settings and config.batch_size != local:
            raise ConfigError(
                f"batch_size={config.batch_size} and global_batch_size={config.global_batch_size} "
                f"disagree for {config.workers} workers; give only one of them."
            )
        return config.model_copy(update={"batch_size": local})

    def changed(self, **changes: Any) -> "Config":
        """These settings with some replaced, checked again."""
        settings = dict(self)
        if changes.keys() & {"batch_size", "global_batch_size"}:
            del settings["batch_size"], settings["global_batch_size"]
        return Config.of(**settings | changes)


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return len(value) <= _LONGEST and all(
            map(_is_plain, value.values() if isinstance(value, dict) else value)
        )
    return value is None or isinstance(value, str | Real | PurePath | Validated)


def to_plain(value: Any) -> Any:
    """`value` as JSON can hold it, described in words if need be."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Validated):
        return {name: to_plain(item) for name, item in value}
    if isinstance(value, dict):
        return {str(name): to_plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value] if len(value) <= _LONGEST else f"<{len(value)} items>"
    if isinstance(value, PurePath):
        return str(value)
    if hasattr(value, "shape"):
        return value.item() if value.shape == () else f"<array of shape {tuple(value.shape)}>"
    if hasattr(value, "__name__"):
        return value.__name__
    return type(value).__name__ if " object at 0x" in (text := repr(value)) else text
