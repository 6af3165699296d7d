"""The settings of `torchrun`."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from labkit.config.deployment import Deployment
from labkit.config.validated import Index
from labkit.errors import ConfigError

# A deployment's settings that mean nothing to a script, and why.
_NOT_FOR_SCRIPTS = {
    "servers": "a script has only workers",
    "colocate": "a script has only workers",
    "device": "the script chooses its own device",
    "seed": "the script sets its own seeds",
}


class Script(Deployment):
    """docs/torchrun.md says what each setting means."""

    script: Any = None  # a path, a module's name, or a function
    args: tuple[Any, ...] = ()
    module: bool = False
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    backend: Literal["labkit"] | None = None
    algorithm: Any = "auto"
    restarts: Index = 0

    @classmethod
    def of(cls, **settings: Any) -> "Script":
        for name, reason in _NOT_FOR_SCRIPTS.items():
            if name in settings:
                raise ConfigError(f"torchrun takes no {name}=: {reason}.")
        return cls(**settings)

    def changed(self, **changes: Any) -> "Script":
        return Script(**dict(self) | changes)

    def to_json(self) -> dict[str, Any]:
        """Variables often hold passwords, so a saved run has only their names."""
        return super().to_json() | {"env": dict.fromkeys(self.env, "")}

    @field_validator("env", mode="before")
    @classmethod
    def _as_text(cls, variables: Any) -> Any:
        if not isinstance(variables, dict):
            return {} if variables is None else variables
        return {name: str(value) for name, value in variables.items()}

    @field_validator("backend", mode="before")
    @classmethod
    def _ours_or_its_own(cls, backend: Any) -> Any:
        if backend not in ("labkit", None):
            raise ValueError('it should be "labkit"; leave it out, and the script uses the one that it names')
        return backend

    @model_validator(mode="after")
    def _suits_a_script(self) -> Self:
        if self.transport in ("nccl", "mpi"):
            raise ConfigError(
                f'transport="{self.transport}" is not for torchrun: name that backend in the script.'
            )
        if self.backend is None and (self.transport != "auto" or self.algorithm != "auto"):
            raise ConfigError('transport and algorithm need backend="labkit". The script\'s own has neither.')
        if any(straggler.phase == "copy" for straggler in self.stragglers):
            raise ConfigError(
                'stragglers: a script can be slowed in "data", "forward", "backward" or "update".'
            )
        return self
