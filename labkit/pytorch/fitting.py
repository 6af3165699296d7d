"""Finds the way of feeding the data, and of calling the module, that gets from a batch to a gradient."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from labkit.config.settings import Config
from labkit.data.dataset import Arrays, Dataset
from labkit.errors import ConfigError, DataError
from labkit.pytorch.batch_norm import with_too_few_samples
from labkit.pytorch.feeding import wants_numbers, ways_to_feed
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.habits import takes_ids
from labkit.pytorch.modes import evaluating
from labkit.pytorch.objective import Objective, calls_for
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.tensors import dtype_name
from labkit.pytorch.work import Work

# Samples in the first batch. It is tried a few times on the caller's CPU, so a large model gets few.
_FEWEST, _MOST = 5, 64
_LARGE = 1_000_000  # parameters

_STAGES = ("data", "module", "loss", "validation")


class Fit(NamedTuple):
    data: Dataset
    batch: FirstBatch
    recipes: list[Recipe]  # all that work with this data and one call; they differ in the targets' shape


class _Size(NamedTuple):
    """As in `FirstBatch`."""

    whole: int
    few: int


class _Misfit(Exception):
    """Its cause is the user's error. Of several, the one to report is that with the highest `rank`."""

    def __init__(self, stage: str, message: str):
        super().__init__(message)
        self.rank: float = _STAGES.index(stage)


def fit(work: Work, config: Config, only_converted: bool) -> Fit:
    misfits: list[_Misfit] = []
    local = _Size(config.batch_size, config.batch_size)  # for a module that takes only that size
    for size in dict.fromkeys([_first_batch_size(work, config), local]):
        for make_data in ways_to_feed(config, _floats_for(work), only_converted):
            try:
                return _fit_data(work, config, _made(make_data, misfits), size)
            except _Misfit as misfit:
                misfits.append(misfit)
    if not misfits:
        raise ConfigError(
            "validation cannot be a name or a file with this dataset; give samples of its kind."
        )
    furthest = max(misfits, key=lambda misfit: misfit.rank)
    kind = DataError if furthest.rank < 1 else ConfigError
    raise kind(str(furthest)) from furthest.__cause__


def _made(make_data: Any, misfits: list[_Misfit]) -> Dataset:
    try:
        return make_data()
    except (ConfigError, DataError) as error:
        if not misfits:
            raise
        raise _Misfit("data", str(error)) from error
    except Exception as error:
        raise _Misfit("data", f"dataset: its samples cannot be read and collated: {error!r}") from error


def _first_batch_size(work: Work, config: Config) -> _Size:
    made = (each for each in work.module.parameters() if not torch.nn.parameter.is_lazy(each))
    if sum(parameter.numel() for parameter in made) > _LARGE:
        return _Size(_FEWEST, few=2)
    size = min(max(2 * config.batch_size, _FEWEST), _MOST)
    return _Size(size, few=size)


def _floats_for(work: Work) -> str:
    first = next(work.module.parameters())
    return "float64" if first.dtype in (torch.float64, torch.complex128) else "float32"


def _fit_data(work: Work, config: Config, data: Dataset, size: _Size) -> Fit:
    reads_labels = work.forward is None and config.collate is None
    try:
        batch = FirstBatch(data.train, size.whole, reads_labels, size.few)
        held_out = (
            None
            if data.validation is None
            else FirstBatch(data.validation, size.whole, reads_labels, size.few)
        )
    except Exception as error:
        raise _Misfit("data", f"dataset: its samples cannot be read and collated: {error!r}") from error
    calls = calls_for(batch.few(), work)
    if not calls:
        raise _Misfit(
            "data",
            f"dataset: in {_described(batch.few())} it is not clear what the module gets and "
            "what the loss gets. Give forward=lambda module, batch: ..., which returns the loss.",
        )

    if data.scaling != "none" and takes_ids(Objective(work, Recipe(calls[0])), batch.few()):
        data = data.unscaled()
        data.notes.append("The module takes features as whole numbers, so scale_features was not applied.")
        return _fit_data(work, config, data, size)

    misfits = []
    for call, casts_batch in itertools.product(calls, (False, True)):
        try:
            recipes = list(_working(work, Recipe(call, casts_batch), data, batch, held_out))
        except _Misfit as misfit:
            misfits.append(misfit)
            continue
        return Fit(data, batch, recipes)
    furthest = max(misfits, key=lambda misfit: misfit.rank)
    is_usual = not isinstance(data.train, Arrays) or data.train.dtype.startswith("float")
    # Among equals, an error with floats and numbered classes is the likeliest to be the real one.
    furthest.rank += 0.2 * is_usual + 0.1 * bool(data.classes)
    raise furthest


def _working(
    work: Work, recipe: Recipe, data: Dataset, batch: FirstBatch, held_out: FirstBatch | None
) -> Iterator[Recipe]:
    """At least one, or it raises."""
    misfit = None
    has_worked = False
    for variant in _with_each_shape_of_targets(work, recipe, data, batch):
        try:
            _try(work, variant, data, batch)
            variant = _for_validation(work, variant, held_out)
        except _Misfit as error:
            misfit = misfit or error
            continue
        has_worked = True
        yield variant
    if misfit and not has_worked:
        raise misfit


def _with_each_shape_of_targets(work: Work, recipe: Recipe, data: Dataset, batch: FirstBatch) -> list[Recipe]:
    """Targets of shape (n,) against outputs of shape (n, 1) would broadcast to (n, n)."""
    if work.forward:
        return [recipe]
    try:
        with with_too_few_samples(work.module, batch.size):
            outputs, targets = Objective(work, recipe).outputs(batch.few())
    except Exception as error:
        samples = f"a batch of samples of shape {data.shape}" if data.shape else _described(batch.few())
        raise _Misfit("module", f"model: it fails on {samples}: {error}") from error
    are_tensors = isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)
    if not are_tensors or outputs.shape == targets.shape or outputs.numel() != targets.numel():
        return [recipe]
    if outputs.ndim == targets.ndim and outputs.squeeze().shape != targets.squeeze().shape:
        return [recipe]  # one may be the other's transpose, which a reshape would scramble
    reshaped = replace(recipe, reshapes_targets=True)
    return [reshaped] if wants_numbers(work.loss) else [recipe, reshaped]


def _try(work: Work, recipe: Recipe, data: Dataset, batch: FirstBatch) -> None:
    objective = Objective(work, recipe)
    try:
        with with_too_few_samples(work.module, batch.size):
            loss = objective(batch.few()).loss
        if loss.requires_grad:
            loss.backward()
    except Exception as error:
        what = "forward" if work.forward else "loss"
        classes = f", and there are {len(data.classes)} classes" if data.classes else ""
        message = f"{what}: it fails on {_described(batch.few())}{classes}: {error}"
        raise _Misfit("loss", message) from error
    finally:
        for parameter in work.parameters().values():
            parameter.grad = None


def _for_validation(work: Work, recipe: Recipe, held_out: FirstBatch | None) -> Recipe:
    if held_out is None:
        return recipe
    for with_grad in False, True:
        try:
            with evaluating(work.module), torch.set_grad_enabled(with_grad):
                Objective(work, recipe)(held_out.few())
            return replace(recipe, validates_with_grad=with_grad)
        except Exception as error:
            cause = error
    message = f"validation: in eval mode there is no loss for its samples ({cause}). validation=0 has none."
    raise _Misfit("validation", message) from cause


def _described(batch: Any) -> str:
    def outline(part: Any) -> str:
        if isinstance(part, torch.Tensor):
            return f"{dtype_name(part.dtype)}{list(part.shape)}"
        if isinstance(part, Mapping):
            return "{" + ", ".join(f"{name}: {outline(value)}" for name, value in part.items()) + "}"
        if isinstance(part, tuple | list):
            return "(" + ", ".join(map(outline, part)) + ")"
        return type(part).__name__

    return f"the batch {outline(batch):.300}"
