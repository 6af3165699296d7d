"""A grid of runs, as a table."""

import itertools
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from labkit.analysis.learning import COSTS, MEASURES, learning_curve, mean_and_spread
from labkit.config.cluster import VirtualCluster
from labkit.config.plain import is_plain, to_plain
from labkit.config.settings import Config
from labkit.errors import ConfigError, DataError, RunError, check_choice
from labkit.plots.sweeps import accuracy_figure, learning_figure, scaling_figure
from labkit.progress_bars import in_notebook, progress_bar
from labkit.runs.run import Run, load
from labkit.runtime.virtual.process import spare_processes
from labkit.tools.sweep_runs import Job, Outcome, outcomes
from labkit.tools.sweep_tasks import client_of, runs_at_once

_RESULTS = [
    "repeat",
    "status",
    "throughput",
    "efficiency",
    "accuracy",
    "seconds",
    "bottleneck",
    "clock",
    "error",
    "path",
    "goodput",
]
_LONGEST_NAME = 100  # characters of a cell's settings that name its run


def sweep(
    grid: Mapping[str, Iterable[Any]],
    *,
    repeats: int = 1,
    cluster: Any = None,
    at_once: int | None = None,
    spread_over: Any = None,
    reuse: bool = False,
    **settings: Any,
) -> "Sweep":
    """Train once for each combination of the values in `grid`, and return a `Sweep` of the results.

    `grid` is a dict of lists, such as `{"workers": [1, 2, 4]}`, and `settings` are shared by all runs. Each
    combination, or cell, is run `repeats` times, each time with the next seed. A run that fails gets a row
    that says why.

    Virtual runs go side by side, and `at_once` says how many. They run on this machine, unless you give a
    Dask cluster as `spread_over`.

    In a script, Ctrl-C returns the rows so far. In a notebook, interrupting the kernel stops the whole cell.
    With `reuse=True`, the runs that an earlier sweep has finished are not made again.
    """
    cells = _cells(grid, settings, cluster)
    for name, count in ("repeats", repeats), ("at_once", 1 if at_once is None else at_once):
        if not isinstance(count, int) or count < 1:
            raise ConfigError(f"{name}={count!r} should be a whole number from 1 up.")
    scaling = "strong" if (settings | cells[0]).get("global_batch_size") else "weak"

    # Whole grids follow one another, so that a machine's slow spell does not fall on one cell's repeats.
    labels = {name: _labels([cell[name] for cell in cells]) for name in grid}
    jobs, planned = [], []
    for repeat, cell in itertools.product(range(repeats), cells):
        shown = {name: labels[name][id(value)] for name, value in cell.items()}
        jobs.append(_job({"name": _name(shown)[:_LONGEST_NAME]} | settings | cell, cluster, repeat))
        planned.append((shown, repeat))

    if spread_over is not None and not all(isinstance(where, VirtualCluster) for _, where in jobs):
        raise ConfigError("spread_over is for runs on a VirtualCluster. To train on Dask, give cluster=.")

    rows = []
    refusals = []  # the errors of cells that could not even start
    bar = progress_bar(total=len(jobs), bar_format="{n_fmt}/{total_fmt}|{bar}| {elapsed}<{remaining} {desc}")
    with (
        bar,
        spare_processes.kept(),
        client_of(spread_over) as client,
        closing(outcomes(jobs, at_once or runs_at_once(client), reuse, client)) as coming,
    ):
        try:
            for shown, repeat in planned:
                bar.set_description_str(_name(shown))
                outcome = next(coming)
                if isinstance(outcome, ConfigError | DataError):
                    refusals.append(outcome)
                rows.append(shown | {"scaling": scaling, "repeat": repeat} | _row(outcome))
                bar.update()
        except KeyboardInterrupt:
            news = f"The sweep was interrupted after {len(rows)} of {len(jobs)} runs."
            if in_notebook():  # the interrupt is meant for the rest of the cell too, and for the cells after
                kept = " Those are saved, and reuse=True goes on from them." if rows else ""
                raise KeyboardInterrupt(news + kept) from None
            warnings.warn(news, stacklevel=2)
    if len(refusals) == len(jobs):
        raise refusals[0]  # the fault is in what the cells share

    table = Sweep(rows, columns=[*grid, "scaling", *_RESULTS])
    table["efficiency"] = _efficiency(table)
    return table


class Sweep(pd.DataFrame):
    """What `sweep` returns: a DataFrame with a row for each run, and with some more methods.

    You can filter its rows, or join sweeps with `pd.concat`, and still use those methods.
    docs/diagnosis.md#sweeping-a-grid describes the columns.
    """

    @property
    def _constructor(self) -> type["Sweep"]:
        return Sweep

    def plot_scaling(self) -> Figure:
        """Plot throughput and efficiency against workers, with a line for each mix of the other settings."""
        done = self[self["throughput"].notna()]
        if "workers" not in self or done.empty:
            raise ConfigError('plot_scaling needs finished runs of a sweep with "workers" in its grid.')
        names = _series_names(done.drop(columns="workers"))
        series = {str(name): cells for name, cells in done.groupby(names, sort=False)}
        return scaling_figure(series, _clock(done))

    def time_to_accuracy(self, target: float) -> pd.Series:
        """Return the seconds that each run took until an epoch ended with at least this accuracy.

        The time is NaN for a run that never got there.
        """
        if not (isinstance(target, int | float | np.floating) and 0 < target <= 1):
            raise ConfigError(f"target={target!r} should be an accuracy above 0 and at most 1, such as 0.95.")
        times = [epochs["time"][epochs["accuracy"] >= target].min() for epochs in map(_epochs, self["path"])]
        return pd.Series(times, self.index, float, "time_to_accuracy")

    def time_to_accuracy_by_cell(self, target: float) -> pd.DataFrame:
        """Sum up `time_to_accuracy` over each cell's repeats, as a DataFrame.

        A row has the number of `runs`, how many `reached` the target, and the `mean`, `std`, `min` and `max`
        of their times.
        """
        times = self.time_to_accuracy(target).groupby(_series_names(self), sort=False)
        table = pd.DataFrame(times.agg(["size", "count", "mean", "std", "min", "max"]))
        return table.rename(columns={"size": "runs", "count": "reached"})

    def plot_learning(self, x: str = "time", y: str = "loss") -> Figure:
        """Plot each cell's learning curve, as the mean of its repeats with a band for their spread.

        `x` is `"time"`, `"steps"` or `"bytes"`, and `y` is `"loss"` or `"accuracy"`.
        """
        check_choice("x", x, COSTS)
        check_choice("y", y, MEASURES)
        series = {}
        for name, cells in self.groupby(_series_names(self), sort=False):
            paths = cells["path"][cells["status"] != "failed"]
            curve = mean_and_spread([learning_curve(load(path)._record, x, y) for path in paths])
            left_out = f" ({len(cells) - len(paths)} of {len(cells)} failed)" * (len(paths) < len(cells))
            series[f"{name}{left_out}"] = curve
        if all(curve.empty for curve in series.values()):
            raise ConfigError(f"plot_learning needs runs that have a {y}. A Profile has none.")
        return learning_figure(series, x, y, _clock(self))

    def plot_time_to_accuracy(self, target: float) -> Figure:
        """Plot each run's accuracy over time, and each cell's median time to reach the `target`."""
        names = _series_names(self)
        # A repeat that never got there counts in the median as the slowest.
        times = self.time_to_accuracy(target).fillna(math.inf).groupby(names).median()
        times = times.replace(math.inf, math.nan)
        curves = {}
        for name, cells in self.groupby(names, sort=False):
            curves[str(name)] = [_epochs(path) for path in cells["path"]]
        excuses = pd.Series("not reached", times.index)
        excuses[self["accuracy"].isna().groupby(names).all()] = "no accuracy"
        excuses[(self["status"] == "failed").groupby(names).all()] = "failed"
        return accuracy_figure(curves, times, excuses, target, _clock(self))


def _cells(grid: Mapping[str, Iterable[Any]], settings: dict[str, Any], cluster: Any) -> list[dict[str, Any]]:
    """Every combination of the grid's values, once the grid has been checked."""
    if not (isinstance(grid, Mapping) and grid):
        raise ConfigError('sweep takes a dict of lists first, such as {"workers": [1, 2, 4]}.')
    hardware = VirtualCluster.model_fields if isinstance(cluster, VirtualCluster) else ()
    choices = []
    for name, values in grid.items():
        check_choice("A key of the grid", name, [*Config.model_fields, "cluster", *hardware])
        if name in settings:
            raise ConfigError(f"{name} is in the grid and among the other settings; give it once.")
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        to_try = list(values) if is_list else []
        if not to_try:
            raise ConfigError(f"The grid's {name} should be a list of one or more values to try.")
        choices.append(to_try)
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*choices)]


def _job(settings: dict[str, Any], cluster: Any, repeat: int) -> Job:
    """For one cell, whose `settings` may include a cluster."""
    cluster = settings.pop("cluster", cluster)
    seed = settings.get("seed", 0)
    if isinstance(seed, int):  # anything else is left for the settings' own check to refuse
        settings["seed"] = seed + repeat
    return settings, cluster


def _row(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, Run):
        return _results(outcome)
    if isinstance(outcome, RunError):
        return (_results(outcome.run) if outcome.run else {"status": "failed"}) | {"error": outcome.summary}
    return {"status": "failed", "error": str(outcome)}


def _results(run: Run) -> dict[str, Any]:
    ends = run._record.columns("steps")["end"]
    return {
        "status": run.status,
        "throughput": run.throughput if run.status != "failed" else math.nan,
        "goodput": run.goodput,
        "accuracy": run.accuracy,
        "seconds": ends.max() if len(ends) else math.nan,
        "bottleneck": run.diagnose().bottleneck,
        "clock": run.clock,
        "path": str(run.path),
    }


def _efficiency(table: pd.DataFrame) -> Any:
    """Throughput a worker, over that of the fewest workers with the same other settings."""
    if "workers" not in table or table.empty:
        return math.nan
    workers = pd.to_numeric(table["workers"], errors="coerce").where(table["throughput"].notna())
    per_worker = table["throughput"] / workers
    series = _series_names(table.drop(columns="workers"))
    has_fewest = workers == workers.groupby(series).transform("min")
    baseline = per_worker.where(has_fewest).groupby(series).transform("median")
    return per_worker / baseline


def _series_names(table: pd.DataFrame) -> Any:
    """A name for each row, from the settings that differ between rows."""
    settings = [name for name in table if name not in _RESULTS]
    varied = [name for name in settings if table[name].astype(str).nunique(dropna=False) > 1]
    if not varied:
        return (table["scaling"] + " scaling").to_numpy()
    return pd.Series([_name(row) for row in table[varied].to_dict("records")]).to_numpy()


def _labels(values: list[Any]) -> dict[int, Any]:
    """How to show each of one setting's values, by its `id`. Objects that would look alike are numbered."""
    distinct = {id(value): value for value in values}
    labels = {key: _shown(value) for key, value in distinct.items()}
    alike = defaultdict(list)
    for key, value in distinct.items():
        if not is_plain(value):
            alike[labels[key]].append(key)
    for label, keys in alike.items():
        if len(keys) > 1:
            labels |= {key: f"{label} #{number}" for number, key in enumerate(keys, start=1)}
    return labels


def _shown(value: Any) -> Any:
    """A setting's value as a table can hold it: a number or a string."""
    if value is None or isinstance(value, VirtualCluster):
        return repr(value)
    plain = to_plain(value)
    return plain if isinstance(plain, str | int | float) else str(plain)


def _name(cell: Mapping[Any, Any]) -> str:
    """
    >>> _name({"workers": 2, "lr": 1e9, "servers": math.nan})
    'workers=2, lr=1e+09'
    """
    parts = []
    for name, value in cell.items():
        if pd.isna(value):  # where sweeps were joined, a setting that only another one varied
            continue
        parts.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(parts)


def _epochs(path: Any) -> pd.DataFrame:
    return load(path).epochs if isinstance(path, str) else pd.DataFrame(columns=["time", "accuracy"])


def _clock(table: pd.DataFrame) -> str:
    return " and ".join(sorted(table["clock"].dropna().unique()))
