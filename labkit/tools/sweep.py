"""A grid of runs, as a table."""

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from labkit.config.cluster import VirtualCluster
from labkit.config.plain import to_plain
from labkit.config.settings import Config
from labkit.errors import ConfigError, DataError, RunError, check_choice
from labkit.plots.sweeps import accuracy_figure, scaling_figure
from labkit.runs.launch import start
from labkit.runs.progress import progress_bar
from labkit.runs.run import Run, load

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
]


def sweep(
    grid: Mapping[str, Iterable[Any]], *, repeats: int = 1, cluster: Any = None, **settings: Any
) -> "Sweep":
    """Train once for each combination of `grid`'s values, `repeats` times, each repeat with the next seed.

    A cell that fails gets a row that says why. After Ctrl-C, the rows so far are returned.
    """
    cells = _cells(grid, settings, cluster)
    if not isinstance(repeats, int) or repeats < 1:
        raise ConfigError(f"repeats={repeats!r} should be a whole number from 1 up.")
    scaling = "strong" if (settings | cells[0]).get("global_batch_size") else "weak"
    rows, errors = [], []
    # Whole grids follow one another, so that a machine's slow spell does not fall on one cell's repeats.
    jobs = list(itertools.product(range(repeats), cells))
    with progress_bar(len(jobs), "{n_fmt}/{total_fmt}|{bar}| {elapsed}<{remaining} {desc}") as bar:
        try:
            for repeat, cell in jobs:
                shown = {name: _shown(value) for name, value in cell.items()}
                bar.set_description_str(_name(shown))
                try:
                    results = _results(
                        _train({"name": _name(shown)[:100]} | settings | cell, cluster, repeat)
                    )
                except (ConfigError, DataError, RunError) as error:
                    errors.append(error)
                    run = getattr(error, "run", None)
                    results = _results(run) if run else {"status": "failed"}
                    results["error"] = getattr(error, "summary", str(error))
                rows.append(shown | {"scaling": scaling, "repeat": repeat} | results)
                bar.update()
        except KeyboardInterrupt:
            warnings.warn(f"The sweep was interrupted after {len(rows)} of {len(jobs)} runs.", stacklevel=2)
    if len(errors) == len(jobs) and not any(isinstance(error, RunError) for error in errors):
        raise errors[0]  # no cell could even start, so the fault is in what they share
    table = Sweep(rows, columns=[*grid, "scaling", *_RESULTS])
    table["efficiency"] = _efficiency(table)
    return table


class Sweep(pd.DataFrame):
    """A DataFrame with a row a run, and two plots. Rows may be filtered, and sweeps joined by `pd.concat`."""

    @property
    def _constructor(self) -> type["Sweep"]:
        return Sweep

    def plot_scaling(self) -> Figure:
        """Throughput and efficiency against workers, with a line for each mix of the other settings."""
        done = self[self["throughput"].notna()]
        if "workers" not in self or done.empty:
            raise ConfigError('plot_scaling needs finished runs of a sweep with "workers" in its grid.')
        names = _series(done.drop(columns="workers"))
        return scaling_figure(
            {str(name): cells for name, cells in done.groupby(names, sort=False)}, _clock(done)
        )

    def time_to_accuracy(self, target: float) -> pd.Series:
        """For each row, the seconds until an epoch first ended with this accuracy. NaN if none did."""
        if not (isinstance(target, int | float | np.floating) and 0 < target <= 1):
            raise ConfigError(f"target={target!r} should be an accuracy above 0 and at most 1, such as 0.95.")
        times = [epochs["time"][epochs["accuracy"] >= target].min() for epochs in map(_epochs, self["path"])]
        return pd.Series(times, self.index, float, "time_to_accuracy")

    def plot_time_to_accuracy(self, target: float) -> Figure:
        """Each run's accuracy over time, and each cell's median time to the `target`."""
        names = _series(self)
        times = (
            self.time_to_accuracy(target).fillna(math.inf).groupby(names).median().replace(math.inf, math.nan)
        )
        curves = {
            str(name): [*map(_epochs, cells["path"])] for name, cells in self.groupby(names, sort=False)
        }
        excuses = pd.Series("not reached", times.index)
        excuses[self["accuracy"].isna().groupby(names).all()] = "no accuracy"
        excuses[(self["status"] == "failed").groupby(names).all()] = "failed"
        return accuracy_figure(curves, times, excuses, target, _clock(self))


def _cells(grid: Mapping[str, Iterable[Any]], settings: dict[str, Any], cluster: Any) -> list[dict[str, Any]]:
    if not (isinstance(grid, Mapping) and grid):
        raise ConfigError('sweep takes a dict of lists first, such as {"workers": [1, 2, 4]}.')
    hardware = VirtualCluster.model_fields if isinstance(cluster, VirtualCluster) else ()
    columns = []
    for name, values in grid.items():
        check_choice("A key of the grid", name, [*Config.model_fields, "cluster", *hardware])
        if name in settings:
            raise ConfigError(f"{name} is in the grid and among the other settings; give it once.")
        if (
            isinstance(values, str | Mapping)
            or not isinstance(values, Iterable)
            or not (values := list(values))
        ):
            raise ConfigError(f"The grid's {name} should be a list of one or more values to try.")
        columns.append(values)
    return [dict(zip(grid, values, strict=True)) for values in itertools.product(*columns)]


def _train(settings: dict[str, Any], cluster: Any, repeat: int) -> Run:
    cluster = settings.pop("cluster", cluster)
    if isinstance(cluster, VirtualCluster):
        cluster = cluster.replace(
            **{name: settings.pop(name) for name in VirtualCluster.model_fields if name in settings}
        )
    if isinstance(seed := settings.get("seed", 0), int):
        settings["seed"] = seed + repeat
    return start(settings, cluster).wait()


def _results(run: Run) -> dict[str, Any]:
    ends = run._record.columns("steps")["end"]
    return {
        "status": run.status,
        "throughput": run.throughput if run.status != "failed" else math.nan,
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
    each, series = table["throughput"] / workers, _series(table.drop(columns="workers"))
    fewest = workers == workers.groupby(series).transform("min")
    return each / each.where(fewest).groupby(series).transform("median")


def _series(table: pd.DataFrame) -> Any:
    """A name for each row, from the settings that differ between rows."""
    varied = [
        name for name in table if name not in _RESULTS and table[name].astype(str).nunique(dropna=False) > 1
    ]
    if not varied:
        return (table["scaling"] + " scaling").to_numpy()
    return pd.Series([_name(row) for row in table[varied].to_dict("records")]).to_numpy()


def _shown(value: Any) -> Any:
    if value is None or isinstance(value, VirtualCluster):
        return repr(value)
    return plain if isinstance(plain := to_plain(value), str | int | float) else str(plain)


def _name(cell: Mapping[Any, Any]) -> str:
    known = {name: value for name, value in cell.items() if not pd.isna(value)}
    return ", ".join(f"{name}={value:{'g' * isinstance(value, float)}}" for name, value in known.items())


def _epochs(path: Any) -> pd.DataFrame:
    return load(path).epochs if isinstance(path, str) else pd.DataFrame(columns=["time", "accuracy"])


def _clock(table: pd.DataFrame) -> str:
    return " and ".join(sorted(table["clock"].dropna().unique()))
