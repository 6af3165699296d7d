"""The base of all settings: immutable, checked by pydantic, and failing with a `ConfigError`."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from labkit.errors import ConfigError, did_you_mean


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_ALIASES = {"learning_rate": "lr", "weight_decay": "wd", "num_workers": "workers", "data": "dataset"}

Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]


class Validated(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    def __init__(self, /, *unnamed: Any, **settings: Any):
        if unnamed:
            names = ", ".join(f"{name}=" for name in list(type(self).model_fields)[:3])
            raise ConfigError(f"{type(self).__name__} takes its arguments by name: {names} and so on.")
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(self._explain(error.errors()[0])) from None

    @classmethod
    def _explain(cls, error: Any) -> str:
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, ConfigError):
            return str(cause)
        name = error["loc"][0]
        if error["type"] == "extra_forbidden":
            return f"There is no setting {name!r}.{did_you_mean(_ALIASES.get(name, name), cls.model_fields)}"
        if error["type"] == "missing":
            return f"{cls.__name__} needs {name}=."
        reason = str(cause or error["msg"].replace("Input", "it", 1))
        return f"{name}={error['input']!r:.80} is not valid: {reason}."
