"""The tables behind a verdict. Times are seconds a step; a table is empty where the run cannot tell."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from labkit.analysis.intervals import Intervals
from labkit.analysis.stages import WITHIN_PASSES, StageTimes, waits_by_cause
from labkit.analysis.steady import NO_TIME, SteadyState

_FIRST_PHASES = ["data", "forward", "backward", "copy", "update", "validate", "checkpoint"]
_LAST_PHASES = ["idle", "other", "wait"]  # any that are not listed come before these
_DIGITS = 9  # to which seconds are rounded, so that rounding errors show as 0
_USAGE_MARGIN = 1  # seconds before and after the steady state in which to look for samples of usage
_FEWEST_SAMPLES = 3  # within the steady state, to do without those on either side of it


def phases(steady: SteadyState) -> pd.DataFrame:
    """A row for each worker, and a column for each phase that takes any time."""
    if steady.spans.empty:
        return pd.DataFrame()
    table = steady.phases.groupby("rank").mean()
    first = [phase for phase in _FIRST_PHASES if phase in table]
    unlisted = table.columns.difference(first + _LAST_PHASES)
    last = [phase for phase in _LAST_PHASES if phase in table]
    table = table[[*first, *unlisted, *last]]
    return table.loc[:, table.max() > NO_TIME]


def arrivals(steady: SteadyState) -> pd.DataFrame:
    """How often each worker is the `last` of its stage to finish, and how far `behind` the median."""
    if steady.spans.empty:
        return pd.DataFrame()
    busy = steady.busy.dropna()  # a row for each step that all took, and a column a rank
    is_alone_in_stage = steady.layout.pipeline > 1 and len(steady.stages) == len(steady.ranks)
    if busy.empty or is_alone_in_stage:
        return pd.DataFrame()
    return pd.concat([_arrivals_among(busy[ranks]) for ranks in steady.stages.values()])


def _arrivals_among(busy: pd.DataFrame) -> pd.DataFrame:
    is_last = busy.ge(busy.max(axis=1) - NO_TIME, axis=0)
    blame = is_last.div(is_last.sum(axis=1), axis=0)  # workers that tie share it
    behind = busy.sub(busy.median(axis=1), axis=0)
    return pd.DataFrame({"last": blame.mean(), "behind": behind.mean().round(_DIGITS)})


def communication(steady: SteadyState) -> pd.DataFrame:
    """Each worker's `hidden` transfers, and its wait split into `exposed` transfers and `for_others`."""
    if steady.transfers.empty:
        return pd.DataFrame()
    waits = steady.phases["wait"].groupby("rank").mean()
    exposed = waits if steady.asynchronous else waits.clip(upper=_exposed(steady))
    table = pd.DataFrame({"hidden": _hidden(steady), "exposed": exposed, "for_others": waits - exposed})
    return table.rename_axis("rank").fillna(0).round(_DIGITS)


def _exposed(steady: SteadyState) -> Any:
    """One time for all workers, or if the model is cut, one for each. A bubble is a wait for others."""
    if not steady.is_cut:
        return steady.exposed
    times = StageTimes(steady)
    by_stage = times.waits[WITHIN_PASSES].sum(axis=1) + times.exposed_gradients + times.on_links
    return pd.Series({rank: by_stage[steady.stage_of(rank)] for rank in steady.ranks})


def waits(steady: SteadyState) -> pd.DataFrame:
    """For a model that is cut: a row for each worker, and a column for each thing that it waits for."""
    if steady.spans.empty or not steady.is_cut:
        return pd.DataFrame()
    table = waits_by_cause(steady).groupby("rank").mean()
    return table.loc[:, table.max() > NO_TIME]


def _hidden(steady: SteadyState) -> pd.Series:
    """The seconds a step in which each worker was working while a transfer of its own was under way."""
    spans = steady.spans
    working = spans[(spans["lane"] == "main") & (spans["row"] >= 0) & (spans["phase"] != "wait")]
    transferring = {rank: Intervals.of(own) for rank, own in steady.transfers.groupby("rank")}
    seconds = {}
    for rank, work in working.groupby("rank"):
        if rank in transferring:
            seconds[rank] = transferring[rank].within(work["start"], work["end"]).sum()
        else:
            seconds[rank] = 0.0
    return pd.Series(seconds) / steady.steps.groupby("rank").size()


class _ServerRow(NamedTuple):
    bytes_in: float
    bytes_out: float
    working: float  # seconds of sums and updates
    link: float  # seconds in which it was only its link that was busy


def servers(steady: SteadyState) -> pd.DataFrame:
    """A `_ServerRow` for each server."""
    any_traffic = (steady.transfers["peer"] >= 0).any()
    count = len(steady.record.info.hosts.get("server", ())) if any_traffic else 0
    rows = [_server_row(steady, server) for server in range(count)]
    return pd.DataFrame(rows, columns=list(_ServerRow._fields)).rename_axis("server")


def _server_row(steady: SteadyState, server: int) -> _ServerRow:
    spans = steady.spans
    work = spans[(spans["role"] == "server") & (spans["rank"] == server)]
    transfers = steady.transfers[steady.transfers["peer"] == server]
    pushes = transfers[transfers["phase"] == "push"]
    pulls = transfers[transfers["phase"] == "pull"]

    # Through shared memory a push moves as it is summed, and that counts as the server's work.
    working = Intervals.of(work).total
    only_transferring = Intervals.of(pd.concat([transfers, work])).total - working
    return _ServerRow(
        bytes_in=steady.per_step(pushes["bytes"].sum()),
        bytes_out=steady.per_step(pulls["bytes"].sum()),
        working=steady.per_step(working),
        link=steady.per_step(max(only_transferring, Intervals.of(pulls).total)),
    )


def staleness(steady: SteadyState) -> pd.DataFrame:
    """The `mean` and `max` staleness of each worker's gradients, unless none is ever stale."""
    known = steady.steps[steady.steps["staleness"] >= 0]
    table = known.groupby("rank")["staleness"].agg(["mean", "max"])
    return table if table["max"].any() else table.head(0)


def processes(steady: SteadyState) -> pd.DataFrame:
    """A row for each rank, servers too: where it runs, what it uses there, and its time in `copy`."""
    info = steady.record.info
    spans = steady.spans
    if spans.empty:
        return pd.DataFrame()
    rows = [(role, rank, host) for role, hosts in steady.hosts.items() for rank, host in enumerate(hosts)]
    table = pd.DataFrame(rows, columns=["role", "rank", "host"]).set_index(["role", "rank"])
    if info.source:  # of another program's ranks, only some may have been traced
        table = table[table.index.isin(steady.ranks, level="rank")]
    if info.processes:
        table["process"] = [info.processes[role][rank] for role, rank in table.index]

    copies = spans[spans["phase"] == "copy"].astype({"role": str})
    copying = copies.groupby(["role", "rank"])["seconds"].sum().reindex(table.index, fill_value=0.0)
    table = table.join(_usage(steady)).assign(copy=copying.map(steady.per_step))
    return table.dropna(axis=1, how="all")


class _UsageRow(NamedTuple):
    cpu: float  # cores
    host_load: float  # the share of its host's cores that any program used
    memory: int
    gpu_load: float
    gpu_memory: float


def _usage(steady: SteadyState) -> pd.DataFrame:
    """A `_UsageRow` for each rank that has two or more samples in or around the steady state."""
    columns = steady.record.columns("usage")
    words = np.array(steady.record.words(), object)
    times = columns["time"]
    near = np.flatnonzero((times > steady.start - _USAGE_MARGIN) & (times < steady.end + _USAGE_MARGIN))
    samples = pd.DataFrame({name: column[near] for name, column in columns.items()})
    samples["role"] = words[columns["role"][near]]

    rows = {}
    for role_and_rank, own in samples.groupby(["role", "rank"]):
        own = _samples_during(steady, own)
        if len(own) > 1:
            rows[role_and_rank] = _UsageRow(
                cpu=np.ptp(own["cpu_seconds"]) / np.ptp(own["time"]),
                host_load=own["host_load"].iloc[1:].mean(),  # each is for the time since the one before
                memory=own["memory"].max(),
                gpu_load=own["gpu_load"].mean(),
                gpu_memory=own["gpu_memory"].where(own["gpu_memory"] >= 0).max(),
            )
    index = pd.MultiIndex.from_tuples(list(rows), names=["role", "rank"])
    return pd.DataFrame(list(rows.values()), index)


def _samples_during(steady: SteadyState, samples: pd.DataFrame) -> pd.DataFrame:
    """Those within the steady state. If it is too short to hold enough, also the one on either side."""
    first, stop = np.searchsorted(samples["time"], [steady.start, steady.end])
    if stop - first < _FEWEST_SAMPLES:
        first = max(first - 1, 0)
        stop = max(stop + 1, 2)
    return samples.iloc[first:stop]


class Evidence(NamedTuple):
    table: Callable[[SteadyState], pd.DataFrame]
    caption: str  # for the reader of a report


EVIDENCE = {
    "phases": Evidence(phases, "Where each worker's step goes. A row adds up to its step."),
    "arrivals": Evidence(
        arrivals,
        "The share of steps in which each worker took longest over its own work, and its lag on the median.",
    ),
    "communication": Evidence(
        communication,
        "Transfers `hidden` behind a worker's own work, those `exposed`, "
        "and its wait `for_others` to arrive.",
    ),
    "waits": Evidence(
        waits,
        "What each worker of a cut model waits for: another stage (the `bubble`), its `tensor` group, "
        "sharding's `allgather` and `reduce_scatter`, or the replicas' `gradients`.",
    ),
    "servers": Evidence(
        servers,
        "Each server's bytes a step, and the seconds for which it was working, or else its link was busy.",
    ),
    "staleness": Evidence(
        staleness, "How many updates came between each worker's pull and its push being applied."
    ),
    "processes": Evidence(
        processes,
        "Each rank's process: cores in use, bytes of memory, the GPU's load and memory, and seconds copying.",
    ),
}
