"""What labkit cannot train as one PyTorch process would, each refused by name."""

import torch

from labkit.config.settings import Config
from labkit.errors import ConfigError
from labkit.kvstore.registry import name_of
from labkit.kvstore.traits import Traits
from labkit.pytorch.batch_norm import norms_in
from labkit.pytorch.recipe import Recipe
from labkit.pytorch.tensors import dtype_name
from labkit.pytorch.work import Work

_AS_UNDER_DDP = (
    "To let each pass have a loss of its own, as under DDP, give forward= a function of (module, batch) that "
    "returns (loss, count), with the batch's number of samples as the count."
)


def check_settings(config: Config) -> None:
    if isinstance(config.loss, type) or not (config.loss is None or callable(config.loss)):
        raise ConfigError("loss should be a function of (outputs, targets), such as torch.nn.MSELoss().")
    if not (config.forward is None or callable(config.forward)):
        raise ConfigError("forward should be a function of (module, batch) that returns the loss.")
    if not (config.collate is None or callable(config.collate)):
        raise ConfigError("collate should be a function from a list of samples to a batch.")
    if config.loss is not None and config.forward is not None:
        raise ConfigError("Give loss or forward, and not both: forward works out the loss itself.")
    if isinstance(config.optimizer, str):
        return
    if not callable(config.optimizer):
        raise ConfigError(
            "optimizer should be a name, or a function that makes one for each worker's copy of the module: "
            "lambda module: torch.optim.AdamW(module.parameters())."
        )
    for name in "momentum", "wd":
        if getattr(config, name):
            raise ConfigError(f"{name} is for labkit's optimizers; give it to your own where you make it.")
    if config.dtype == "float16":
        raise ConfigError("dtype='float16' scales the loss for labkit's optimizers only; use 'bfloat16'.")


def check_exact(
    config: Config,
    traits: Traits,
    work: Work,
    recipe: Recipe,
    optimizer: torch.optim.Optimizer | None,
    is_whole: bool,
    trained: dict[str, torch.nn.Parameter],
    moved: list[str],
) -> None:
    """`is_whole` says that the optimizer must have the whole model in one place.

    The weights that are `moved` have other values after a few forward passes.
    """
    store = name_of(config.kvstore)
    summed_workers = config.workers if traits.in_step and not traits.local else 1
    is_split = summed_workers * config.accumulate > 1
    _check_loss(recipe, config.accumulate, is_split)
    _check_types(config, trained)

    if once := [name for name in moved if name not in recipe.changes_weights]:
        raise ConfigError(
            f"model: it sets the weight {once[0]} from its first batch, of which each worker has a part. "
            "Call the module on a batch before you give it to labkit."
        )
    if recipe.changes_weights and (traits.has_servers or config.dtype == "float16"):
        raise ConfigError(
            f"model: its forward pass writes to the weight {recipe.changes_weights[0]}, as max_norm or a "
            "clamp does, and the copy that gets updated would not see that. Use kvstore='allreduce', and "
            "no dtype='float16'."
        )
    if norms_in(work.module, synchronised=True) and not traits.in_step:
        raise ConfigError(f"model: SyncBatchNorm needs workers that go in step, and those of {store} do not.")

    needs = f"{type(optimizer).__name__} may look at whole tensors"
    if recipe.hooks_need_sum:
        needs = f"the hook on {recipe.hooks_need_sum[0]} must see that parameter's whole gradient"
        if (optimizer is None and is_split) or (optimizer and config.clip_norm):
            raise ConfigError(
                f"model: {needs}, which it cannot with clip_norm, float16, dcasgd, or a Strategy and an "
                "optimizer by name."
            )
    if is_whole and (traits.shards_state or config.servers > 1):
        cut = "among the workers" if traits.shards_state else f"among {config.servers} servers"
        raise ConfigError(
            f"optimizer: {needs}, and {store} cuts them up {cut}. Use allreduce, or one server."
        )


def _check_loss(recipe: Recipe, accumulate: int, is_split: bool) -> None:
    if recipe.loss_is == "of one pass" and is_split:
        raise ConfigError(
            "The loss of the first batch is not a mean over its samples or tokens: the gradients of its two "
            "parts do not add up to that of the whole. Samples may act on each other, padding may count, or "
            "its terms may be means or sums over different things. " + _AS_UNDER_DDP
        )
    if recipe.loss_is in ("of whole batch", "shared means") and accumulate > 1:
        raise ConfigError(
            f"loss: it needs the whole batch at once, which accumulate={accumulate} never has. "
            + _AS_UNDER_DDP
        )


def _check_types(config: Config, trained: dict[str, torch.nn.Parameter]) -> None:
    for name, parameter in trained.items():
        kind = dtype_name(parameter.dtype)
        if config.dtype == "float16" and (kind == "float64" or parameter.is_complex()):
            raise ConfigError(f"dtype='float16' cannot hold {name}, which is {kind}.")
        if config.compression and kind in ("float64", "complex128"):
            raise ConfigError(f"compression works on float32, and {name} is {kind}.")
