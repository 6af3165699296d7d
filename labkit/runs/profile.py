"""`Profile`: the ways in which a user can describe a model that is only sizes and times."""

from collections.abc import Sequence
from typing import Any

from labkit.config.limits import MOST_LAYERS, check_size
from labkit.config.validated import Count, Positive, Validated
from labkit.errors import ConfigError, check_choice
from labkit.nn.model import LayerInfo
from labkit.nn.sizes_only import SizesOnlyBlueprint, equal_layers, resized, timed
from labkit.nn.zoo import IMAGENET, IMAGENET_MODELS
from labkit.runs.models import is_torch_module


class _Arguments(Validated):
    megabytes: Positive | None
    layers: Count | None
    samples_per_second: Positive | None


class Profile(SizesOnlyBlueprint):
    """A model by name, a PyTorch module, or `megabytes` of float32 weights in `layers` equal layers.

    `samples_per_second` is one worker's speed on its own. Without it, a named model's speed follows
    from its FLOPs and the virtual GPU. With a name, `megabytes` scales every layer to that total.

    >>> Profile("resnet18").parameters
    11689512
    """

    def __init__(
        self,
        model: Any = None,
        *,
        megabytes: float | None = None,
        layers: int | None = None,
        samples_per_second: float | None = None,
        input_shape: Sequence[int] | None = None,
    ):
        given = _Arguments(megabytes=megabytes, layers=layers, samples_per_second=samples_per_second)
        self._arguments: dict[str, Any] = {
            "model": model if isinstance(model, str | None) else type(model).__name__,
            **dict(given),
        }
        self.samples_per_second = given.samples_per_second
        if model is not None:
            if layers is not None:
                raise ConfigError("This model has layers of its own; leave out layers=.")
            described = _measured(model, input_shape)
        elif megabytes is None or samples_per_second is None:
            raise ConfigError("A Profile needs a model's name, or both megabytes= and samples_per_second=.")
        else:
            check_size("layers", given.layers or 1, MOST_LAYERS)
            described = equal_layers(given.layers or 1)
        if given.megabytes is not None:
            described = resized(described, given.megabytes)
        if given.samples_per_second is not None:
            described = timed(described, 1 / given.samples_per_second)
        super().__init__(described)

    @classmethod
    def _of(cls, layers: list[LayerInfo]) -> "Profile":
        """Of the layers that a run recorded."""
        profile = cls.__new__(cls)
        SizesOnlyBlueprint.__init__(profile, layers)
        profile.samples_per_second = None
        profile._arguments = {"megabytes": round(profile.megabytes, 2), "layers": len(layers)}
        return profile

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._arguments.items() if value is not None]
        return f"labkit.Profile({', '.join(given).removeprefix('model=')})"


def _measured(model: Any, shape: Sequence[int] | None) -> list[LayerInfo]:
    if is_torch_module(model):
        from labkit.pytorch.description import describe_on_zeros

        return describe_on_zeros(model, tuple(shape) if shape else None)
    check_choice("Profile: model", model, IMAGENET_MODELS)
    usual_shape, classes = IMAGENET
    return IMAGENET_MODELS[model]().describe(tuple(shape or usual_shape), classes)
