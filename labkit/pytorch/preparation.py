"""From the settings of a run with a PyTorch module to its blueprint and its data.

It all happens in the caller, on a copy of the module and one batch, so a refusal comes before the run.
"""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from labkit.config.settings import Config
from labkit.data.dataset import Arrays, Dataset
from labkit.errors import ConfigError
from labkit.kvstore.traits import Traits
from labkit.pytorch.blueprint import TorchBlueprint
from labkit.pytorch.description import check_module, describe
from labkit.pytorch.feeding import wants_numbers
from labkit.pytorch.first_batch import FirstBatch
from labkit.pytorch.fitting import Fit, fit
from labkit.pytorch.habits import must_hold_back, with_habits
from labkit.pytorch.hooks import needs_sum, take_hooks
from labkit.pytorch.modes import evaluating
from labkit.pytorch.notes import notes_on
from labkit.pytorch.objective import Objective, Outcome
from labkit.pytorch.optimizers import Named, base_rate, is_elementwise, make_optimizer
from labkit.pytorch.parameters import flat_dtype, layers_of
from labkit.pytorch.randomness import states_kept
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.refusals import check_exact, check_settings
from labkit.pytorch.scoring import class_scores
from labkit.pytorch.splitting import Splitting, how_it_splits
from labkit.pytorch.tensors import as_array, dtype_name
from labkit.pytorch.work import Work, is_pytorchs, uncompiled

Parameters = dict[str, torch.nn.Parameter]


@dataclass
class Prepared:
    blueprint: TorchBlueprint
    data: Dataset
    base_rate: float  # of the user's own optimizer
    facts: dict[str, Any]  # for the record


def prepare(config: Config, traits: Traits, by_pytorch: bool, only_converted: bool) -> Prepared:
    """With `by_pytorch`, PyTorch makes the updates even if `optimizer` is one of labkit's names."""
    check_module(config.model)
    check_settings(config)
    optimizer = config.optimizer
    if isinstance(optimizer, str):
        optimizer = Named(optimizer, config.momentum, config.wd) if by_pytorch else None
    users = Work(config.model, config.loss, config.forward, optimizer, config.callbacks)
    with states_kept(), uncompiled(), torch.enable_grad():
        return _try_out(users, config, traits, only_converted)


def _try_out(users: Work, config: Config, traits: Traits, only_converted: bool) -> Prepared:
    work = users.copy()
    work.start_training()
    on_sum = _take_hooks_that_need_sum(work)
    with warnings.catch_warnings(action="ignore"):  # most are about ways of feeding it that are then dropped
        found = fit(work, config, only_converted)
    batch = found.batch
    optimizer = _optimizer_of(work)
    trained = _trained(work, optimizer)
    moved = _moved_by_now(users, trained)

    with warnings.catch_warnings(action="ignore"):
        splitting = _best_splitting(work, found, config)
    recipe = replace(splitting.recipe, hooks_need_sum=tuple(name for name in on_sum if name in trained))
    objective = Objective(work, recipe)
    outcome = objective(batch.few())
    data = _with_classes(found.data, outcome, config.dataset)
    recipe = _finished(with_habits(recipe, objective, work, trained, batch.few), config, data)
    is_whole = optimizer is not None and not is_elementwise(optimizer, recipe)
    dtype = "float16" if config.dtype == "float16" else dtype_name(flat_dtype(trained))
    check_exact(config, traits, work, recipe, optimizer, is_whole, trained, moved)
    if optimizer is None:
        recipe = replace(recipe, hooks_need_sum=())  # they stay on their parameters, as there is one pass
    data.notes += notes_on(config, work, recipe, data, splitting.doubt, outcome)

    slots = _slots_after_a_step(optimizer, trained) if optimizer else 0
    facts = _facts(work, recipe, slots, is_whole) | {"only_converted": only_converted}
    content = batch.whole()
    layers = describe(work, trained, lambda: objective(content), batch.size)
    recipe = replace(recipe, holds_back=must_hold_back(lambda: objective(batch.few()).loss, trained, layers))
    blueprint = TorchBlueprint(
        _materialised(users, recipe, batch).frozen(), recipe, layers, dtype, slots, config.seed
    )
    return Prepared(blueprint, data, base_rate(optimizer) if optimizer else 0.0, facts)


def _take_hooks_that_need_sum(work: Work) -> list[str]:
    made = {name: each for name, each in work.parameters().items() if not torch.nn.parameter.is_lazy(each)}
    names = [name for name, parameter in made.items() if needs_sum(parameter)]
    for name in names:
        take_hooks(made[name])
    return names


def _optimizer_of(work: Work) -> torch.optim.Optimizer | None:
    if work.optimizer is None:
        return None
    try:
        optimizer, _ = make_optimizer(work)
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"optimizer: it is called with the module, and fails: {error!r}") from error
    return optimizer


def _trained(work: Work, optimizer: torch.optim.Optimizer | None) -> Parameters:
    """A parameter that the optimizer does not have is frozen."""
    parameters = work.parameters()
    if optimizer:
        members = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not members <= set(map(id, parameters.values())):
            raise ConfigError("optimizer: it has a tensor that is no parameter of the module or of the loss.")
        for parameter in parameters.values():
            parameter.requires_grad_(parameter.requires_grad and id(parameter) in members)
    trained = {name: each for name, each in parameters.items() if each.requires_grad and each.numel()}
    if not trained:
        raise ConfigError("optimizer: it has no parameter that requires a gradient.")
    return {name: each for layer in layers_of(trained).values() for name, each in layer.items()}


def _moved_by_now(users: Work, trained: Parameters) -> list[str]:
    """The weights that forward passes have changed."""
    given = users.parameters()
    made = (name for name in trained if name in given and not torch.nn.parameter.is_lazy(given[name]))
    return [name for name in made if not torch.equal(given[name].detach().cpu(), trained[name])]


def _best_splitting(work: Work, found: Fit, config: Config) -> Splitting:
    splittings = [how_it_splits(work, recipe, found.batch, config) for recipe in found.recipes]
    return next((each for each in splittings if each.adds_up), splittings[0])


def _finished(recipe: Recipe, config: Config, data: Dataset) -> Recipe:
    """With what follows from the settings."""
    generators = recipe.generators | ({"torch"} - data.train.generators)  # in case it draws only at times
    recipe = replace(recipe, precision=config.dtype, accumulates=config.accumulate > 1, generators=generators)
    if getattr(config.loss, "reduction", None) == "sum" and (
        recipe.loss_is == "sum" or is_pytorchs(config.loss)
    ):
        return replace(recipe, loss_is="sum", counted_by={}, divides_sum=isinstance(config.optimizer, str))
    if isinstance(data.train, Arrays) and config.forward is None:
        ignores_nothing = config.loss is None and data.train.y.min() >= 0
        if ignores_nothing or wants_numbers(config.loss):  # then the workers need not count together
            return replace(recipe, counted_by={})
    return recipe


def _with_classes(data: Dataset, outcome: Outcome, source: Any) -> Dataset:
    """Labels that are used as they are stand for the module's outputs."""
    found = class_scores(outcome)
    if data.classes or found is None or outcome.targets.ndim != 1:
        return data
    count = found[0].shape[1]
    names = getattr(source, "classes", ())  # as torchvision's datasets have them
    return replace(data, classes=list(names if len(names) == count else range(count)))


def _slots_after_a_step(optimizer: torch.optim.Optimizer, trained: Parameters) -> int:
    """The parameters have gradients."""
    kept = [parameter.data.clone() for parameter in trained.values()]
    try:
        optimizer.step()
    except Exception as error:
        name = type(optimizer).__name__
        raise ConfigError(
            f"optimizer: {name}.step() is called with no closure, and fails: {error}"
        ) from error
    state = [each for each in tree_leaves(list(optimizer.state.values())) if isinstance(each, torch.Tensor)]
    used = sum(parameter.numel() for parameter in trained.values() if parameter.grad is not None)
    optimizer.state.clear()
    for parameter, values in zip(trained.values(), kept, strict=True):
        parameter.data, parameter.grad = values, None
    return math.ceil(sum(each.numel() for each in state if each.ndim) / max(used, 1))


def _facts(work: Work, recipe: Recipe, slots: int, is_whole: bool) -> dict[str, Any]:
    replay: dict[str, Any] = {}  # settings with which a model of sizes only takes the same time
    if not isinstance(work.optimizer, Named | None):
        replay["optimizer"] = "adam" if slots > 1 else "sgd"
    if recipe.precision == "bfloat16":
        replay["dtype"] = "float32"
    if is_whole:
        replay["bucket_mb"] = 1e9
    widened = {
        name: dtype_name(tensor.dtype)
        for name, tensor in work.state().items()
        if tensor.is_complex()
        or (tensor.is_floating_point() and as_array(tensor).itemsize != tensor.itemsize)
    }
    return {"call": recipe.call, "casts_batch": recipe.casts_batch, "widened": widened, "replay": replay}


def _materialised(users: Work, recipe: Recipe, batch: FirstBatch) -> Work:
    """A lazy module makes its parameters in its first pass."""
    if not any(map(torch.nn.parameter.is_lazy, users.state().values())):
        return users
    work = users.copy()
    with evaluating(work.module), torch.no_grad():
        Objective(work, replace(recipe, precision="float32"))(batch.few())
    return work
