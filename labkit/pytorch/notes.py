"""What a run tells its user, wherever it does other than their own loop would."""

from collections.abc import Iterator

import torch

from labkit.config.settings import Config
from labkit.data.dataset import Arrays, Dataset
from labkit.pytorch.batch_norm import norms_in
from labkit.pytorch.datasets import Stream
from labkit.pytorch.objective import Outcome
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.work import Work


def notes_on(
    config: Config, work: Work, recipe: Recipe, data: Dataset, doubt: str, outcome: Outcome
) -> Iterator[str]:
    is_users = isinstance(config.dataset, tuple | list | torch.utils.data.Dataset)
    if is_users and data.scaling != "none":
        yield f"The features were {data.scaling}; scale_features=False leaves them as they are."
    are_numbers = all(isinstance(label, int) for label in data.classes)
    if (
        is_users
        and isinstance(data.train, Arrays)
        and are_numbers
        and data.classes != [*range(len(data.classes))]
    ):
        yield f"The labels {data.classes!s:.60} were numbered from 0, in that order, to fit the module."
    if recipe.call == "first two":
        yield "A sample's first item goes to the module and its second to the loss; the rest is unused."
    if recipe.reshapes_targets:
        yield "The targets were given the shape of the module's outputs, so that they do not broadcast."
    if recipe.divides_sum:
        yield "The summed loss is divided by the batch's size. With your own optimizer, it would not be."
    if doubt and config.workers * config.accumulate > 1:
        yield doubt
    if work.loss is None and _fits_either_axis(outcome):
        yield "The classes are taken to be on axis 1 of the outputs, though the last would fit too."
    if (buffer := _own_buffer(work, recipe)) and config.workers * config.accumulate > 1:
        yield f"Each pass updates its own worker's {buffer}, as under DDP, and not one from the whole batch."
    if getattr(config.model, "_compiled_call_impl", None):
        yield "The workers' copies are not compiled by module.compile(); give torch.compile(module) instead."
    if not work.module.training and _has_training_mode(work.module):
        yield "The module is in eval mode, so dropout and batch norm are frozen. module.train() undoes it."
    if not isinstance(config.optimizer, str) and isinstance(config.lr, float):
        yield f"lr={config.lr:g} replaces your optimizer's first rate; its other groups keep their ratios."
    if isinstance(data.train, Stream) and not data.train.repeats():
        yield "The stream's order follows no seed, so within an epoch workers may repeat or miss samples."


def _fits_either_axis(outcome: Outcome) -> bool:
    scores, targets = outcome.outputs, outcome.targets
    if not (isinstance(scores, torch.Tensor) and isinstance(targets, torch.Tensor) and scores.ndim > 2):
        return False
    return scores.shape[:-1] == targets.shape == scores.shape[:1] + scores.shape[2:]


def _own_buffer(work: Work, recipe: Recipe) -> str | None:
    """One that the module changes, other than a norm's, of which that is well known."""
    modules = dict(work.module.named_modules(remove_duplicate=False))
    for name in recipe.changes_buffers:
        if not isinstance(modules.get(name.rpartition(".")[0]), torch.nn.modules.batchnorm._NormBase):
            return name
    return None


def _has_training_mode(module: torch.nn.Module) -> bool:
    drops = any(isinstance(part, torch.nn.modules.dropout._DropoutNd) and part.p for part in module.modules())
    return drops or bool(norms_in(module))
