"""Runs side by side: their curves, and the settings and phases in which they differ."""

import os
from itertools import combinations
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from labkit.analysis import evidence
from labkit.analysis.summary import duration
from labkit.errors import ConfigError
from labkit.plots.evidence import bars
from labkit.plots.figure import RunFigure
from labkit.plots.labels import comparable, distinct_labels
from labkit.plots.style import remark
from labkit.runs.run import Run, load

_NOTICEABLE = 0.03  # a change in a phase, as a share of the longer step
_INCIDENTAL = {"rank_order", "seed", "steps", "epochs", "max_seconds"}  # a rerun may change these


def compare(*runs: Run | str | os.PathLike[str]) -> "Comparison":
    """Compare two or more runs with the first of them, and return a `Comparison`.

    You can give each as a `Run`, or as the path of a saved one.
    """
    given: Any = runs
    if len(given) == 1 and isinstance(given[0], list | tuple):
        given = given[0]
    if len(given) < 2 or not all(isinstance(run, Run | str | os.PathLike) for run in given):
        raise ConfigError("compare takes two or more runs, or the paths of saved ones.")
    return Comparison([run if isinstance(run, Run) else load(run) for run in given])


class Comparison:
    """What `compare` returns. Print it to read how each run differs from the first."""

    def __init__(self, runs: list[Run]):
        self._runs = runs
        self._diagnoses = [run.diagnose() for run in runs]
        labels = distinct_labels([run._record for run in runs], numbers_twins=False)
        self._names = [f"run {number} ({label})" for number, label in enumerate(labels, start=1)]

        columns = {name: _settings(run) for name, run in zip(self._names, runs, strict=True)}
        settings = pd.DataFrame(columns, dtype=object)
        differing = {name for pair in combinations(runs, 2) for name in _changes(*pair)}
        self.settings = settings[settings.index.isin(differing)]
        """A DataFrame of the settings in which the runs differ, with a column for each run."""

        means = [evidence.phases(diagnosis._steady).mean() for diagnosis in self._diagnoses]
        self.phases = pd.concat(means, axis=1, keys=self._names).fillna(0.0)
        """A DataFrame of the seconds that a step spends in each phase, with a column for each run."""

        self.speedup = runs[-1].throughput / runs[0].throughput
        """The last run's throughput, divided by the first run's."""

    def __repr__(self) -> str:
        lines = []
        for name, run in zip(self._names, self._runs, strict=True):
            if run.error:
                lines.append(f"{name} failed: {run.error.summary}")
        for number in range(1, len(self._runs)):
            lines += self._how_fast(number)
            lines += self._settings_that_differ(number)
            lines += self._phases_that_differ(number)
            lines += self._rank_or_machine(number)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        from labkit.plots.pages import render

        return render("comparison.html", lines=repr(self).splitlines(), picture=self.plot())

    def plot(self) -> Figure:
        """Draw the runs' curves together, above the time that each spends in each phase."""
        figure = RunFigure(timeline=False)
        figure.draw([run._record for run in self._runs], labels=self._names)
        if self.phases.empty:
            figure.lower.set_axis_off()
            remark(figure.lower, "these runs have no times for their phases")
        else:
            clocks = " and ".join(sorted({run.clock for run in self._runs}))
            short_names = [f"run {number + 1}" for number in range(len(self._runs))]
            by_run = self.phases.T.set_axis(short_names)
            bars(figure.lower, by_run, "Where a worker's step goes", f"{clocks} ms a step", scale=1e3)
        return figure.figure

    # Each of these sets the run at position `number` against the first, in as many lines as it takes.

    def _how_fast(self, number: int) -> list[str]:
        first, run = self._runs[0], self._runs[number]
        lines = [
            f"{self._names[number]} has {run.throughput / first.throughput:.2f}x the throughput of "
            f"{self._names[0]}: {run.throughput:,.1f} against {first.throughput:,.1f} samples/s."
        ]
        if len(run.failures) or len(first.failures):
            lines.append(
                f"That is their speed while they ran. With failures, their goodput is {run.goodput:.0%} "
                f"against {first.goodput:.0%}."
            )
        if run.clock != first.clock:
            lines.append(f"Its times are {run.clock}, and the first run's are {first.clock}.")
        return lines

    def _settings_that_differ(self, number: int) -> list[str]:
        changes = _changes(self._runs[0], self._runs[number])
        differences = [f"{name} {change.new} (was {change.old})" for name, change in changes.items()]
        return [f"Settings that differ: {', '.join(differences)}."] if differences else []

    def _phases_that_differ(self, number: int) -> list[str]:
        old, new = self.phases.iloc[:, 0], self.phases.iloc[:, number]
        if not (old.any() and new.any()):  # a log has no phases
            return []
        gaps = (new - old).abs().sort_values(ascending=False)
        moved = gaps.index[gaps > _NOTICEABLE * max(old.sum(), new.sum())]
        differences = [f"{phase} {duration(new[phase])} (was {duration(old[phase])})" for phase in moved]
        return [f"Phases that differ: {', '.join(differences)}."] if differences else []

    def _rank_or_machine(self, number: int) -> list[str]:
        """If a job was run again with its ranks moved, the slowness went with its rank, or stayed behind."""
        first, second = self._diagnoses[0], self._diagnoses[number]
        both_straggle = first.bottleneck == second.bottleneck == "straggler"
        if not (both_straggle and _same_job(self._runs[0], self._runs[number])):
            return []
        old_rank = first.rank or 0
        new_rank = second.rank or 0
        old_place = _places(self._runs[0])[old_rank]
        new_place = _places(self._runs[number])[new_rank]
        if old_rank == new_rank and old_place != new_place:
            return [f"Rank {old_rank} is slow on {old_place} and on {new_place}: the cause is in its work."]
        if old_rank != new_rank and old_place == new_place and new_place != "":
            return [
                f"Rank {old_rank} and then rank {new_rank} were slow on {new_place}: "
                "the cause is that machine."
            ]
        return []


class _Change(NamedTuple):
    old: Any
    new: Any


def _changes(first: Run, second: Run) -> dict[str, _Change]:
    """Each setting that both runs have, and that differs. Another program's job has only a few."""
    old, new = _settings(first), _settings(second)
    if _same_profile(first, second):
        del old["model"]
    shared = [name for name in old if name in new]
    return {name: _Change(old[name], new[name]) for name in shared if repr(old[name]) != repr(new[name])}


def _same_profile(first: Run, second: Run) -> bool:
    """Whether they time the same layers with no data, as a run and its replay do under different names."""
    one, other = first._record.info, second._record.info
    return bool(one.layers) and one.layers == other.layers and not (one.data or other.data)


def _same_job(first: Run, second: Run) -> bool:
    same_kind = first.clock == second.clock and first._record.info.source == second._record.info.source
    return same_kind and _changes(first, second).keys() <= _INCIDENTAL


def _places(run: Run) -> list[str]:
    """Each worker's host; or its Dask worker, if they all share one host."""
    info = run._record.info
    on_one_host = len(set(info.hosts["worker"])) <= 1
    if on_one_host and info.processes:
        return info.processes["worker"]
    return info.hosts["worker"]


def _settings(run: Run) -> dict[str, Any]:
    return comparable(run._record.info)
