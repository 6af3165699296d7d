"""`tune`, and what it returns."""

import itertools
from collections.abc import Callable
from typing import Any

import pandas as pd

from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.config.settings import Config
from labkit.config.transformers import PRESETS
from labkit.errors import ConfigError, OutOfMemory
from labkit.kvstore.registry import name_of
from labkit.nn.block_model import BlockBlueprint, BlockOptions
from labkit.plots.picture import Picture
from labkit.plots.tuning import tuning_figure
from labkit.progress_bars import progress_bar
from labkit.runs.defaults import in_words
from labkit.runs.fitting import needs_in_words
from labkit.runs.plan import checked
from labkit.runs.profile import Profile
from labkit.runs.runtimes import runtime_for
from labkit.runs.task import Task, task_of
from labkit.runtime.virtual.process import spare_processes
from labkit.tools.tuning.search import search
from labkit.tools.tuning.space import Choice, Job, Space
from labkit.tools.tuning.trials import Trials

_ROWS_SHOWN = 10
_OF_RANKS = (
    "priority",
    "servers",
    "stragglers",
    "faults",
    "rank_order",
    "min_workers",
)  # checked with each choice
_ALWAYS_SHOWN = ("kvstore", "batch_size", "accumulate")


def tune(*, cluster: Any = None, **settings: Any) -> "Tuning":
    """Search for the quickest way to run a job, and return a `Tuning`.

    It takes the settings of `train`, and chooses those that affect only speed if you leave them out. Give one
    of those a list, and it tries only the values in the list. After Ctrl-C, it returns the best so far.
    docs/tuning.md lists what it chooses among.
    """
    with progress_bar(total=0, bar_format="{n_fmt} tried, {elapsed}") as bar:
        return tuned(settings, cluster, on_trial=lambda _: bar.update())


def tuned(settings: dict[str, Any], cluster: Any, on_trial: Callable[[int], object]) -> "Tuning":
    """`on_trial` is told how many choices have been tried."""
    settings = dict(settings)
    given = {name: settings.pop(name) for name in Choice._fields if name in settings}
    if settings.get("resume") is not None:
        raise ConfigError(
            "tune tries new runs, so leave out resume. A run can resume with the best settings."
        )
    if isinstance(settings.get("model"), str) and settings["model"] in PRESETS:
        settings["model"] = Profile(settings["model"])
    config, task = _plainest(settings, given, cluster)
    settings |= {"workers": config.workers, "global_batch_size": config.global_batch_size}
    space = Space(_job(config, task, cluster), given)

    with spare_processes.kept():
        numbers = itertools.count(1)
        trials = Trials(settings, task, cluster, on_result=lambda: on_trial(next(numbers)))
        is_complete = True
        try:
            search(space, trials)
        except KeyboardInterrupt:
            if not trials.results:
                raise
            is_complete = False
    if not trials.results:
        raise _why_none(trials, config)
    return Tuning(settings | {"cluster": cluster}, trials, is_complete)


class Tuning:
    """What `tune` returns. Print it to see the quickest choices."""

    def __init__(self, settings: dict[str, Any], trials: Trials, is_complete: bool):
        self.is_complete = is_complete
        """False if you cut the search short with Ctrl-C."""

        ranked = sorted(trials.results, key=trials.seconds)
        self.best = settings | ranked[0]._asdict()
        """A dict with every setting of the winner, ready for `labkit.train(**found.best)`."""

        self.caveats = trials.results[ranked[0]].caveats
        """A sentence for each way in which the winner goes beyond what has been validated."""

        self._clock = "virtual" if isinstance(settings["cluster"], VirtualCluster) else "measured"
        self._capacity = trials.capacity
        self._too_large = len(trials.too_large)
        self._labels = [_label(choice) for choice in ranked]

        self.table = pd.DataFrame([_row(choice, trials) for choice in ranked])
        """A DataFrame with a row for each choice that ran, with the quickest first."""

        self.table["shard_size"] = self.table["shard_size"].astype("Int64")
        if self._clock == "measured":
            del self.table["validated"]

    def plot(self) -> Picture:
        """Draw the quickest choices, and every choice's step time against its memory."""
        return tuning_figure(self.table.assign(label=self._labels), self._capacity, self._clock)

    def __repr__(self) -> str:
        table = self.table.head(_ROWS_SHOWN)
        shown = pd.DataFrame({"step (s)": table["step_seconds"].map("{:.4g}".format)})
        shown["memory (GB)"] = (table["peak_memory"] / 1e9).map("{:.3g}".format)
        if table["mfu"].notna().any():
            shown["MFU"] = table["mfu"].map("{:.1%}".format)
        shown["bottleneck"] = table["bottleneck"]
        lines = shown.to_string(index=False).splitlines()
        labels = ["", *self._labels]
        left_out = f", and {self._too_large} more did not fit" if self._too_large else ""
        heading = f"The quickest of {len(self.table)} choices that ran, in {self._clock} time{left_out}:"
        rows = [f"{line}  {label}".rstrip() for line, label in zip(lines, labels, strict=False)]
        chosen = {name: self.best[name] for name in Choice._fields}
        best = f"Best: {in_words(_unusual(Choice(**chosen)))}."
        validity = self.caveats or ["It lies within what was validated."] * (self._clock == "virtual")
        cut_short = [] if self.is_complete else ["The search was interrupted, so there may be a better one."]
        return "\n".join([heading, *rows, best, *cut_short, *validity])


def _plainest(settings: dict[str, Any], given: dict[str, Any], cluster: Any) -> tuple[Config, Task]:
    """The job with nothing cut, which shows what is wrong with any setting that is not to be chosen."""
    plain: dict[str, Any] = {"kvstore": "allreduce"}
    if settings.get("global_batch_size") is None:
        if given.keys() & {"tensor_parallel", "pipeline_parallel", "accumulate"} or isinstance(
            given.get("batch_size"), list
        ):
            raise ConfigError("tune needs global_batch_size, which is what all of its choices keep the same.")
        plain["batch_size"] = given.get("batch_size")
    else:  # it may be less than the workers, if they are to share replicas
        plain["workers"] = 1
    runtime = runtime_for(cluster)
    shared = {name: value for name, value in settings.items() if name not in _OF_RANKS}
    config = checked(shared | plain, runtime)
    workers = Deployment(workers=settings.get("workers", Deployment().workers)).workers
    return config.model_copy(update={"workers": workers}), task_of(config, runtime, None)


def _job(config: Config, task: Task, cluster: Any) -> Job:
    layers = 1
    if isinstance(task.blueprint, BlockBlueprint):
        layers = sum(block.is_body for block in task.blueprint.blocks(*task.sizes, BlockOptions()))
    architecture = task.transformer.architecture if task.transformer else None
    gpus_per_host = cluster.gpus_per_host if isinstance(cluster, VirtualCluster) else None
    return Job(config.workers, config.global_batch_size, layers, architecture, gpus_per_host)


def _why_none(trials: Trials, config: Config) -> Exception:
    if trials.too_large:
        choice, needed = min(trials.too_large.items(), key=lambda item: sum(item[1].values()))
        error = OutOfMemory(
            f"No choice fits on workers={config.workers}. The nearest is {in_words(_unusual(choice))}. "
            f"{needs_in_words(needed, trials.capacity)} Use more workers."
        )
        error.needed, error.capacity, error.fits_with = needed, trials.capacity, {}
        return error
    if trials.refused:
        return next(iter(trials.refused.values()))
    return ConfigError(
        f"With the settings that you gave, workers={config.workers} cannot share "
        f"global_batch_size={config.global_batch_size}. Leave out some of them, or give a larger batch."
    )


def _row(choice: Choice, trials: Trials) -> dict[str, Any]:
    result = trials.results[choice]._asdict()
    result["validated"] = not result.pop("caveats")
    names = {name: name_of(getattr(choice, name)) for name in ("kvstore", "algorithm", "schedule")}
    return result | choice._asdict() | names | {"recompute": choice.recompute or "none"}


def _unusual(choice: Choice) -> dict[str, Any]:
    usual = Choice._field_defaults
    return {
        name: value
        for name, value in choice._asdict().items()
        if name in _ALWAYS_SHOWN or value != usual[name]
    }


def _label(choice: Choice) -> str:
    """
    >>> _label(Choice("zero", tensor_parallel=4, recompute="full", batch_size=2, accumulate=8))
    'zero, tensor 4, recompute full, 8 x batch 2'
    """
    has_schedule = choice.pipeline_parallel > 1
    parts = [
        name_of(choice.kvstore) + (f" in {choice.shard_size}s" if choice.shard_size else ""),
        name_of(choice.algorithm) if choice.algorithm != "auto" else "",
        f"tensor {choice.tensor_parallel}" if choice.tensor_parallel > 1 else "",
        f"{choice.pipeline_parallel} stages, {name_of(choice.schedule)}" if has_schedule else "",
        f"{choice.virtual_stages} chunks" if choice.virtual_stages > 1 else "",
        f"recompute {choice.recompute}" if choice.recompute else "",
        f"{choice.accumulate} x batch {choice.batch_size}",
        f"{choice.bucket_mb:g} MB" if "bucket_mb" in _unusual(choice) else "",
    ]
    return ", ".join(filter(None, parts))
