"""The settings of a run. docs/settings.md gives the meaning of each.

Names that a higher floor defines (stores, models, optimizers) are checked when the run is planned.
"""

import math
from typing import Any, Literal

from pydantic import TypeAdapter, field_validator

from labkit.config.deployment import Deployment
from labkit.config.validated import Count, Fraction, Index, NonNegative, Positive
from labkit.errors import ConfigError

LIVE_SETTINGS = ("lr", "batch_size", "global_batch_size", "stragglers")
_LONGEST = 4096  # items of a list that is saved as it is
_RATE: TypeAdapter[float] = TypeAdapter(NonNegative)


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
