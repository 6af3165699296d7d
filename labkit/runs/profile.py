"""`Profile`: the ways in which a user can describe a model that is only sizes and times."""

import os
from collections.abc import Sequence
from typing import Any

from labkit.config.hugging_face import read_config
from labkit.config.limits import MOST_LAYERS, check_size
from labkit.config.transformers import PRESETS, Architecture
from labkit.config.validated import Count, Positive, Validated
from labkit.errors import ConfigError, check_choice
from labkit.nn import inception
from labkit.nn.model import LayerInfo
from labkit.nn.sizes_only import SizesOnlyBlueprint, equal_layers, resized, timed
from labkit.nn.transformer.blueprint import Transformer
from labkit.nn.zoo import IMAGENET, IMAGENET_MODELS
from labkit.runs.models import is_torch_module

_INCEPTION = "inception-v3"


class _Arguments(Validated):
    megabytes: Positive | None
    layers: Count | None
    samples_per_second: Positive | None
    seq_len: Count | None


class Profile(SizesOnlyBlueprint):
    """A model that has only sizes and costs, and no weights. Pass one as `model=` to study speed alone.

    `model` is a name such as `"resnet50"` or `"llama3-8b"`, the path of a Hugging Face `config.json`, or a
    PyTorch module. `input_shape` is the shape of one sample, and `seq_len` is the tokens in a transformer's
    sample. With any model but a transformer, `megabytes` scales the layers to that total.

    `samples_per_second` is the speed of one worker alone. Without it, the speed follows from the model's
    FLOPs and the virtual GPU.

    With no `model`, give `megabytes` and `samples_per_second`, and the weights are spread over so many equal
    `layers`. docs/virtual-cluster.md#profiles has more.

    >>> Profile("resnet18").parameters, Profile("llama3-8b").parameters
    (11689512, 8030261248)
    """

    def __init__(
        self,
        model: Any = None,
        *,
        megabytes: float | None = None,
        layers: int | None = None,
        samples_per_second: float | None = None,
        input_shape: Sequence[int] | None = None,
        seq_len: int | None = None,
    ):
        given = _Arguments(
            megabytes=megabytes, layers=layers, samples_per_second=samples_per_second, seq_len=seq_len
        )
        self._arguments: dict[str, Any] = {"model": _in_words(model), **dict(given)}
        self.samples_per_second = given.samples_per_second
        if model is not None and layers is not None:
            raise ConfigError("This model has layers of its own; leave out layers=.")
        if architecture := _architecture(model, given.seq_len):
            if megabytes is not None or input_shape is not None:
                raise ConfigError(
                    "A transformer has sizes of its own; leave out megabytes= and input_shape=."
                )
            transformer = Transformer(
                architecture, has_values=False, samples_per_second=given.samples_per_second
            )
            super().__init__(transformer.describe((), 0), transformer)
        elif seq_len is not None:
            raise ConfigError("seq_len is for a transformer.")
        else:
            super().__init__(_chain_of_layers(model, given, input_shape))

    @classmethod
    def transformer(cls, *, samples_per_second: float | None = None, **sizes: Any) -> "Profile":
        """Make the profile of a transformer of any size, from the arguments of `labkit.nn.gpt`."""
        return cls(Transformer(Architecture(**sizes)), samples_per_second=samples_per_second)

    @classmethod
    def _of(cls, model: SizesOnlyBlueprint) -> "Profile":
        """Of the model that a run recorded."""
        layers = model.describe((), 0)
        profile = cls.__new__(cls)
        SizesOnlyBlueprint.__init__(profile, layers, model._transformer)
        profile.samples_per_second = None
        profile._arguments = {"megabytes": round(profile.megabytes, 2), "layers": len(layers)}
        if model._transformer:
            profile._arguments = {"model": model._transformer}
        return profile

    def __repr__(self) -> str:
        given = [f"{name}={value!r}" for name, value in self._arguments.items() if value is not None]
        return f"labkit.Profile({', '.join(given).removeprefix('model=')})"


def _in_words(model: Any) -> Any:
    if isinstance(model, os.PathLike):
        return os.fspath(model)
    return model if isinstance(model, str | Transformer | None) else type(model).__name__


def _architecture(model: Any, seq_len: int | None) -> Architecture | None:
    """If the model is a transformer."""
    is_name = isinstance(model, str)
    if is_name and model in (*IMAGENET_MODELS, _INCEPTION):
        return None
    if isinstance(model, Transformer):
        sizes = dict(model.architecture)
    elif is_name and model in PRESETS:
        sizes = PRESETS[model]
    elif isinstance(model, os.PathLike) or (
        is_name and (model.endswith(".json") or os.path.exists(os.path.expanduser(model)))
    ):
        sizes = read_config(model)
    else:
        return None
    sizes = sizes | {"seq_len": seq_len or sizes["seq_len"]}
    return Architecture(**sizes)


def _chain_of_layers(model: Any, given: _Arguments, input_shape: Sequence[int] | None) -> list[LayerInfo]:
    if model is not None:
        described = _measured(model, input_shape)
    elif given.megabytes is None or given.samples_per_second is None:
        raise ConfigError("A Profile needs a model's name, or both megabytes= and samples_per_second=.")
    else:
        check_size("layers", given.layers or 1, MOST_LAYERS)
        described = equal_layers(given.layers or 1)
    if given.megabytes is not None:
        described = resized(described, given.megabytes)
    if given.samples_per_second is not None:
        described = timed(described, 1 / given.samples_per_second)
    return described


def _measured(model: Any, shape: Sequence[int] | None) -> list[LayerInfo]:
    if is_torch_module(model):
        from labkit.pytorch.description import describe_on_zeros

        return describe_on_zeros(model, tuple(shape) if shape else None)
    check_choice("Profile: model", model, [*IMAGENET_MODELS, _INCEPTION, *PRESETS])
    usual_shape, classes = IMAGENET
    if model == _INCEPTION:
        if shape and tuple(shape) != inception.INPUT:
            raise ConfigError(f"{model} takes images of shape {inception.INPUT}; leave out input_shape=.")
        return inception.inception_v3(classes)
    return IMAGENET_MODELS[model]().describe(tuple(shape or usual_shape), classes)
