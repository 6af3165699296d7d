"""A rank that is slow on purpose."""

from typing import Literal, Self

from pydantic import Field, model_validator

from labkit.config.validated import Index, NonNegative, Validated
from labkit.errors import ConfigError


class Straggler(Validated):
    """A rank that you slow down on purpose. Give a list of these as the setting `stragglers`.

    `phase` is the part of each step to slow: `"data"`, `"forward"`, `"backward"`, `"copy"` or `"update"`.
    `delay` adds so many seconds to it, once a step, and `factor` makes it so many times as long. Give either
    or both.

    `"update"` slows whoever runs the optimizer. That is server `rank` if the run has servers, and otherwise
    worker `rank`.

    >>> print(Straggler(rank=0, phase="backward", delay=0.02))
    rank 0 backward +20 ms
    """

    rank: Index = 0
    phase: Literal["data", "forward", "backward", "copy", "update"] = "backward"
    delay: NonNegative = 0.0
    factor: float = Field(default=1.0, ge=1, allow_inf_nan=False)

    @model_validator(mode="after")
    def _says_how_slow(self) -> Self:
        if not self.model_fields_set & {"delay", "factor"}:
            raise ConfigError("A Straggler needs delay= (seconds a step) or factor= (times slower).")
        return self

    def __str__(self) -> str:
        factor = f" x{self.factor:g}" if self.factor != 1 else ""
        delay = f" +{self.delay * 1000:g} ms" if self.delay else ""
        return f"rank {self.rank} {self.phase}{factor}{delay}"
