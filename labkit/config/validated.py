"""Checking what users give with pydantic, and failing with a `ConfigError` that names the fault."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from numbers import Integral
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from labkit.errors import ConfigError, did_you_mean


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_ALIASES = {
    "learning_rate": "lr",
    "weight_decay": "wd",
    "num_workers": "workers",
    "nproc_per_node": "workers",
    "data": "dataset",
}

Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Index = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Fraction = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_not_a_flag)]


class Validated(BaseModel):
    """The base of all settings. They cannot be changed once they are made."""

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
        return _not_valid(name, error["input"], error)


def checked(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` as the type `annotation`, or raise a `ConfigError` that calls it `name`.

    Nothing is guessed: text does not pass for a number, nor 2.0 for a whole one.

    >>> checked("rate", 1, float)
    1.0
    """
    plain = value
    if isinstance(value, bool):  # `momentum=False` is a common way to write 0
        plain = float(value) if _takes_fractions(annotation) else value
    elif isinstance(value, Integral):  # NumPy's integers too
        plain = int(value)
    try:
        return _validator(annotation).validate_python(plain)
    except ValidationError as error:
        raise ConfigError(_not_valid(name, value, error.errors()[0])) from None


def checked_arguments(owner: str, dataclass: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` for a dataclass, each `checked` against the annotation of its field."""
    annotations = {field.name: field.type for field in fields(dataclass)}
    for name in arguments:
        if name not in annotations:
            raise ConfigError(f"{owner} has no argument {name!r}.{did_you_mean(name, annotations)}")
    return {name: checked(f"{owner}: {name}", value, annotations[name]) for name, value in arguments.items()}


def _takes_fractions(annotation: Any) -> bool:
    return annotation is float or any(_takes_fractions(part) for part in get_args(annotation))


@cache
def _validator(annotation: Any) -> Any:
    return TypeAdapter(annotation, config=ConfigDict(strict=True, arbitrary_types_allowed=True))


def _not_valid(name: str, value: Any, error: Any) -> str:
    """One of pydantic's errors, as a sentence."""
    reason = error["msg"].removeprefix("Value error, ").replace("Input", "it", 1)
    return f"{name}={value!r:.80} is not valid: {reason}."
