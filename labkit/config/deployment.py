"""Who runs where."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from labkit.config.plain import _is_plain, to_plain
from labkit.config.straggler import Straggler
from labkit.config.validated import Count, Index, NonNegative, Positive, Validated
from labkit.errors import ConfigError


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
