"""Runs side by side: their curves, and the settings and phases in which they differ."""

import html
import os
from itertools import combinations
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from labkit.analysis import evidence
from labkit.analysis.summary import duration
from labkit.errors import ConfigError
from labkit.plots.evidence import bars
from labkit.plots.figure import Picture, RunFigure, label
from labkit.plots.style import remark
from labkit.runs.run import Run, load

_NOTICEABLE = 0.03  # of a step
_INCIDENTAL = {"rank_order", "seed", "steps", "epochs", "max_seconds"}  # a rerun may change these


def compare(*runs: Run | str | os.PathLike[str]) -> "Comparison":
    """Set two or more runs, or their paths, against the first."""
    given: Any = runs[0] if len(runs) == 1 and isinstance(runs[0], list | tuple) else runs
    if len(given) < 2 or not all(isinstance(run, Run | str | os.PathLike) for run in given):
        raise ConfigError("compare takes two or more runs, or the paths of saved ones.")
    return Comparison([run if isinstance(run, Run) else load(run) for run in given])


class Comparison:
    """`settings` and `phases` have a column a run. `speedup` is the last's throughput over the first's."""

    def __init__(self, runs: list[Run]):
        self._runs = runs
        self._verdicts = [run.diagnose() for run in runs]
        self._names = names = _names(runs)
        settings = pd.DataFrame(dict(zip(names, map(_settings, runs), strict=True)), dtype=object)
        differing = {name for pair in combinations(runs, 2) for name in _changes(*pair)}
        self.settings = settings[settings.index.isin(differing)]
        means = [evidence.phases(verdict._steady).mean() for verdict in self._verdicts]
        self.phases = pd.concat(means, axis=1, keys=names).fillna(0.0)
        self.speedup = runs[-1].throughput / runs[0].throughput

    def __repr__(self) -> str:
        named = zip(self._names, self._runs, strict=True)
        lines = [f"{name} failed: {run.error.summary}" for name, run in named if run.error]
        for number in range(1, len(self._runs)):
            lines += self._against_first(number)
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, repr(self).splitlines()))
        return f"<p>{lines}</p>{self._figure().html()}"

    def plot(self) -> Figure:
        """The runs' curves overlaid, above the time that each spends in each phase."""
        return self._figure()

    def _figure(self) -> Picture:
        figure = RunFigure(timeline=False)
        figure.draw([run._record for run in self._runs], labels=self._names)
        if self.phases.empty:
            figure.lower.set_axis_off()
            remark(figure.lower, "these runs have no times for their phases")
        else:
            clocks = " and ".join(sorted({run.clock for run in self._runs}))
            numbered = self.phases.T.set_axis([f"run {n + 1}" for n in range(len(self._runs))])
            bars(figure.lower, numbered, "Where a worker's step goes", f"{clocks} ms a step", 1e3)
        return figure.figure

    def _against_first(self, number: int) -> list[str]:
        first, run = self._runs[0], self._runs[number]
        lines = [
            f"{self._names[number]} has {run.throughput / first.throughput:.2f}x the throughput of "
            f"{self._names[0]}: {run.throughput:,.1f} against {first.throughput:,.1f} samples/s."
        ]
        if run.clock != first.clock:
            lines.append(f"Its times are {run.clock}, and the first run's are {first.clock}.")
        changed = _changes(first, run)
        if differences := [f"{name} {new} (was {old})" for name, (old, new) in changed.items()]:
            lines.append(f"Settings that differ: {', '.join(differences)}.")
        old, new = self.phases.iloc[:, 0], self.phases.iloc[:, number]
        gaps = (new - old).abs().sort_values(ascending=False)
        if old.any() and new.any() and len(moved := gaps[gaps > _NOTICEABLE * max(old.sum(), new.sum())]):
            changes = (
                f"{phase} {duration(new[phase])} (was {duration(old[phase])})" for phase in moved.index
            )
            lines.append(f"Phases that differ: {', '.join(changes)}.")
        alike = (first.clock, first._record.info.source) == (run.clock, run._record.info.source)
        if alike and changed.keys() <= _INCIDENTAL:  # it is the same job again
            lines += self._rank_or_machine(number)
        return lines

    def _rank_or_machine(self, number: int) -> list[str]:
        """If ranks changed places between two runs, the slowness either moved with its rank, or stayed."""
        first, second = self._verdicts[0], self._verdicts[number]
        if {first.bottleneck, second.bottleneck} != {"straggler"}:
            return []
        before, after = _places(self._runs[0]), _places(self._runs[number])
        was, now = first.rank or 0, second.rank or 0
        if was == now and before[was] != after[now]:
            return [f"Rank {was} is slow on {before[was]} and on {after[now]}: the cause is in its work."]
        if was != now and before[was] == after[now] != "":
            return [f"Rank {was} and then rank {now} were slow on {after[now]}: the cause is that machine."]
        return []


def _places(run: Run) -> list[str]:
    """Each worker's host; or its Dask worker, if they all share one."""
    info = run._record.info
    return (info.hosts if len(set(info.hosts["worker"])) > 1 else info.processes or info.hosts)["worker"]


def _changes(first: Run, second: Run) -> dict[str, tuple[Any, Any]]:
    """Both values of each setting that differs. Another program's job has only a few that are known."""
    old, new = _settings(first), _settings(second)
    one, other = first._record.info, second._record.info
    if one.layers and one.layers == other.layers and not (one.data or other.data):
        del old["model"]  # one profile under two descriptions, as a run and its replay have
    return {name: (x, new[name]) for name, x in old.items() if name in new and repr(x) != repr(new[name])}


def _settings(run: Run) -> dict[str, Any]:
    info = run._record.info
    if info.source:
        return {name: value for name, value in info.settings.items() if value and name != "name"}
    hardware = info.cluster if info.clock == "virtual" else {"transport": info.transport}
    slow = {"stragglers": " and ".join(map(str, run.config.stragglers)) or None}
    return {name: value for name, value in (info.settings | hardware | slow).items() if name != "name"}


def _names(runs: list[Run]) -> list[str]:
    return [f"run {number} ({label(run._record)})" for number, run in enumerate(runs, start=1)]
