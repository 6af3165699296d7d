"""Continuing a saved run: its settings become the defaults, and its checkpoint the start."""

import os
from typing import Any

from labkit.config.catalog import LAYOUT_SETTINGS
from labkit.config.plain import to_plain
from labkit.config.settings import Config
from labkit.errors import ConfigError
from labkit.nn.model import LayerInfo
from labkit.runs.handle import RunHandle
from labkit.runs.opening import check_settings_are_known, open_run
from labkit.training.resuming import Resumption

LIMITS = ("epochs", "steps", "max_seconds")


class EarlierRun:
    """The run that the setting `resume` names."""

    def __init__(self, resume: Any):
        if not isinstance(resume, RunHandle | str | os.PathLike):
            raise ConfigError(
                f"resume={resume!r:.80} is not valid: it should be a run, or the folder of one."
            )
        self._run = resume if isinstance(resume, RunHandle) else open_run(resume)
        self._info = self._run._record.info
        checkpoint = self._run._record.checkpoint()
        if checkpoint is None:
            raise ConfigError(
                f"resume: {self._run.name} has no checkpoint. Use checkpoint_every= on runs that may fail."
            )
        self._checkpoint = checkpoint
        check_settings_are_known(self._run, "resume")

    def settings_with(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings of the new run: those `given`, and the old run's for the rest."""
        was_loaded = self._run._driver is None
        for name in self._info.described:
            if was_loaded and name not in given:
                raise ConfigError(f"resume: a saved run holds no code or arrays, so give {name}= again.")
        dropped = self._superseded_by(given)
        kept = {name: value for name, value in self._at_checkpoint().items() if name not in dropped}
        return kept | given | {"resume": str(self._run.path)}

    def resumption(self, config: Config, layers: list[LayerInfo], samples: int) -> Resumption:
        """What the new run's workers start from. It raises if they could not."""

        def same(name: str) -> bool:
            return to_plain(getattr(config, name)) == to_plain(getattr(self._run.config, name))

        self._check_same_task(layers, samples)
        resumption = Resumption(
            self._checkpoint,
            same_layout=all(same(name) for name in LAYOUT_SETTINGS),
            same_optimizer=same("optimizer"),
        )
        self._check_unfinished("steps", config.steps, done=self._checkpoint.step)
        self._check_unfinished("epochs", config.epochs, done=resumption.seen / samples)
        return resumption

    def _at_checkpoint(self) -> dict[str, Any]:
        """The old settings, with the live changes that had been made by then."""
        settings = dict(self._run.config)
        for change in self._info.changes:
            if change["step"] <= self._checkpoint.step:
                settings |= change["settings"]
                if "batch_size" in change["settings"]:
                    passes = settings["workers"] * settings["accumulate"]
                    settings["global_batch_size"] = settings["batch_size"] * passes
        return settings

    def _superseded_by(self, given: dict[str, Any]) -> set[str]:
        old: Config = self._run.config
        # The global batch stays and the local one goes, so that other workers carry on the same training.
        dropped = {"name", "resume", "batch_size"}
        if given.get("batch_size") is not None:
            dropped.add("global_batch_size")
        if any(limit in given for limit in LIMITS):
            dropped.update(LIMITS)
        if given.get("workers", old.workers) != old.workers:
            dropped.update(("rank_order", "stragglers"))
        if not old.servers:
            dropped.add("servers")
        return dropped

    def _check_same_task(self, layers: list[LayerInfo], samples: int) -> None:
        name = self._run.name
        ours = {tensor: list(shape) for layer in layers for tensor, shape in layer.tensors.items()}
        theirs = {
            tensor: list(shape) for layer in self._info.layers for tensor, shape in layer["tensors"].items()
        }
        if ours != theirs:
            raise ConfigError(f"resume: the parameters of this model are not those of {name}'s.")
        if samples != self._info.data["train"]:
            raise ConfigError(
                f"resume: {name} had {self._info.data['train']} training samples, not {samples}."
            )

    def _check_unfinished(self, unit: str, limit: int | None, done: float) -> None:
        if limit is not None and done >= limit:
            raise ConfigError(
                f"resume: {self._run.name} has done {done:g} {unit} already; give a larger {unit}=."
            )
