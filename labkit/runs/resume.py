"""Continuing a saved run: its settings become the defaults, and its checkpoint the start."""

import os
from typing import Any

from labkit.config.settings import Config
from labkit.errors import ConfigError
from labkit.nn.model import LayerInfo
from labkit.record.checkpoint import Checkpoint
from labkit.runs.run import Run, load

_LIMITS = ("epochs", "steps", "max_seconds")


def inherit(resume: Any, given: dict[str, Any]) -> tuple[dict[str, Any], Run, Checkpoint]:
    """The settings of the new run, the old run, and its checkpoint."""
    if not isinstance(resume, Run | str | os.PathLike):
        raise ConfigError(f"resume={resume!r:.80} is not valid: it should be a run, or the folder of one.")
    run = resume if isinstance(resume, Run) else load(resume)
    info = run._record.info
    if (checkpoint := run._record.checkpoint()) is None:
        raise ConfigError(
            f"resume: {run.name} has no checkpoint. Use checkpoint_every= on runs that may fail."
        )
    for name in info.described if run._driver is None else ():
        if name not in given:
            raise ConfigError(f"resume: a saved run holds no code or arrays, so give {name}= again.")
    config: Config = run.config
    saved = dict(config)
    for change in info.changes:
        if change["step"] <= checkpoint.step:
            saved |= change["settings"]
            if "batch_size" in change["settings"]:
                saved["global_batch_size"] = saved["batch_size"] * saved["workers"] * saved["accumulate"]
    # The global batch stays, so that other workers carry on the same training.
    dropped = {"name", "resume", "batch_size"}
    if given.get("batch_size") is not None:
        dropped.add("global_batch_size")
    if given.keys() & set(_LIMITS):
        dropped.update(_LIMITS)
    if given.get("workers", config.workers) != config.workers:
        dropped.update(("rank_order", "stragglers"))
    if not config.servers:
        dropped.add("servers")
    settings = {name: value for name, value in saved.items() if name not in dropped}
    return settings | given | {"resume": str(run.path)}, run, checkpoint


def check_fit(
    config: Config, layers: list[LayerInfo], samples: int, old: Run, checkpoint: Checkpoint
) -> None:
    info = old._record.info
    ours = {name: list(shape) for layer in layers for name, shape in layer.tensors.items()}
    if ours != {name: list(shape) for layer in info.layers for name, shape in layer["tensors"].items()}:
        raise ConfigError(f"resume: the parameters of this model are not those of {old.name}'s.")
    if samples != info.data["train"]:
        raise ConfigError(f"resume: {old.name} had {info.data['train']} training samples, not {samples}.")
    epochs = min(each["seen"] for each in checkpoint.info) / samples
    for limit, done in ("steps", checkpoint.step), ("epochs", epochs):
        if getattr(config, limit) is not None and done >= getattr(config, limit):
            raise ConfigError(
                f"resume: {old.name} has done {done:g} {limit} already; give a larger {limit}=."
            )
