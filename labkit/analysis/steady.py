"""The part of a run that a verdict is about: its latest steps at full speed, under one set of settings."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from labkit.analysis.intervals import Intervals
from labkit.analysis.summary import steady_rows
from labkit.record.record import Record

_MOST_STEPS = 200  # of the slowest worker
_MOST_ROWS = 2000  # steps of all workers together, so that a live verdict stays cheap
_FEWEST_STEPS = 3  # after a live change, before the verdict leaves out what came before it
_NOT_MOVING = ("data", "update", "copy")  # phases on a side lane that are not communication


class SteadyState:
    """`steps` and `spans` are the run's tables, cut down. A step lasts until the next one starts."""

    def __init__(self, record: Record):
        self.record = record
        self.asynchronous = record.info.waits_for_others == "never"
        self.in_step = record.info.waits_for_others == "each step"
        hosts = record.info.hosts  # another program's record may be of one rank among many
        self.alone = not record.info.source and sum(map(len, hosts.values())) == 1
        self.steps = _steps(record, self.in_step)
        self.ranks = [int(rank) for rank in self.steps["rank"].unique()]
        self.start, self.end = self.steps["start"].min(), self.steps["end"].max()
        self.spans = _spans(record, self.start, self.end)
        self.spans["row"] = _rows_of(self.spans, self.steps)
        self.lengths = self.steps.groupby("rank")["length"].mean()  # of each rank's mean step
        self.step = float(self.lengths.mean())

    @cached_property
    def phases(self) -> pd.DataFrame:
        """Seconds of each step, by rank and step, in each phase of the main lane.

        Waiting for its own optimizer, which runs on a side lane, counts as a rank's `update`.
        """
        workers = self.spans[self.spans["role"] == "worker"]
        main = workers[(workers["lane"] == "main") & (workers["row"] >= 0)]
        table = pd.DataFrame(index=pd.MultiIndex.from_frame(self.steps[["rank", "step"]]))
        for phase, spans in main.groupby("phase", observed=True):
            table[phase] = np.bincount(spans["row"], spans["seconds"], len(table))
        table = table.reindex(columns=list(dict.fromkeys([*table.columns, "update", "wait"])), fill_value=0.0)
        updating = np.zeros(len(table))
        for rank, spans in workers[workers["phase"] == "update"].groupby("rank"):
            waits = self.waits[self.waits["rank"] == rank]
            held_up = Intervals.of(spans).within(waits["start"], waits["end"])
            updating += np.bincount(waits["row"], held_up, len(table))
        table["update"] += updating
        table["wait"] -= updating
        table["other"] = np.maximum(self.steps["length"].to_numpy() - table.sum(axis=1), 0)
        return table

    @cached_property
    def busy(self) -> pd.DataFrame:
        """Seconds in which a rank did not wait for communication: a row a step, and a column a rank."""
        return self.phases.drop(columns="wait").sum(axis=1).unstack("rank")

    @cached_property
    def waits(self) -> pd.DataFrame:
        spans = self.spans
        return spans[(spans["phase"] == "wait") & (spans["role"] == "worker") & (spans["row"] >= 0)]

    @cached_property
    def transfers(self) -> pd.DataFrame:
        """The workers' pushes, pulls and collectives."""
        spans = self.spans
        return spans[(spans["lane"] != "main") & ~spans["phase"].isin(_NOT_MOVING)]

    @cached_property
    def exposed(self) -> float:
        """The seconds of a step that go to communication, leaving out the wait for a slower worker.

        The rank that waits least is the one that arrived last, so it waited for nobody.
        """
        waits = self.phases["wait"].unstack("rank")
        if self.in_step:
            return float(waits.min(axis=1).mean())
        return float(waits.mean().mean() if self.asynchronous else waits.mean().min())

    def per_step(self, seconds: float) -> float:
        """An amount for the whole stretch, as an amount a step."""
        return float(seconds * self.step / (self.end - self.start))


def largest(by_rank: Any) -> int:
    """The rank at which a Series is greatest."""
    return int(by_rank.idxmax())


def _steps(record: Record, in_step: bool) -> pd.DataFrame:
    columns, chosen = record.columns("steps"), steady_rows(record)
    names = ["rank", "step", "start", "end", "samples", "staleness"]
    if not chosen:
        return pd.DataFrame({name: columns[name][:0] for name in names} | {"length": np.empty(0)})
    since = max((change["time"] for change in record.info.changes), default=-np.inf)
    if all((columns["start"][rows] > since).sum() >= _FEWEST_STEPS for rows in chosen):
        chosen = [rows[columns["start"][rows] > since] for rows in chosen]
    most = max(min(_MOST_STEPS, _MOST_ROWS // len(chosen)), 20)
    since = min(columns["start"][rows[-most:][0]] for rows in chosen)
    chosen = [rows[columns["end"][rows] > min(since, columns["start"][rows[-1]])] for rows in chosen]
    steps = pd.DataFrame({name: columns[name][np.concatenate(chosen)] for name in names})
    steps["end"] = steps.groupby("rank")["start"].shift(-1).fillna(steps["end"])
    common = steps.groupby("step")["rank"].transform("size") == len(chosen)
    if in_step and common.any():
        steps = steps[common].reset_index(drop=True)
    return steps.assign(length=steps["end"] - steps["start"])


def _spans(record: Record, start: float, end: float) -> pd.DataFrame:
    spans = pd.DataFrame(record.spans_between(start, end))
    for name in ("role", "lane", "phase", "key"):
        spans[name] = pd.Categorical.from_codes(spans[name], pd.Index(record.words()))
    return spans.assign(seconds=spans["end"] - spans["start"])


def _rows_of(spans: pd.DataFrame, steps: pd.DataFrame) -> np.ndarray:
    """For each span of a worker, the row of the step that its middle falls in. Else -1."""
    found, middles = np.full(len(spans), -1), (spans["start"] + spans["end"]).to_numpy() / 2
    ranks = np.where(spans["role"] == "worker", spans["rank"], -1)
    for rank, own in steps.groupby("rank"):
        inside = (ranks == rank) & (middles >= own["start"].min()) & (middles <= own["end"].max())
        found[inside] = own.index[np.searchsorted(own["start"], middles[inside], "right") - 1]
    return found
