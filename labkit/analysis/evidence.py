"""The tables behind a verdict. Times are seconds a step; a table is empty where the run cannot tell."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from labkit.analysis.intervals import Intervals
from labkit.analysis.steady import SteadyState

_ORDER = ["data", "forward", "backward", "copy", "update", "validate", "checkpoint"]


def phases(steady: SteadyState) -> pd.DataFrame:
    """Where each worker's step goes. A row adds up to its step."""
    if steady.spans.empty:
        return pd.DataFrame()
    table = steady.phases.groupby("rank").mean()
    first, last = [phase for phase in _ORDER if phase in table], ["other", "wait"]
    table = table[[*first, *table.columns.difference(first + last), *last]]
    return table.loc[:, table.max() > 1e-9]


def arrivals(steady: SteadyState) -> pd.DataFrame:
    """The share of steps in which each worker took longest over its own work, and its lag on the median."""
    if steady.spans.empty or (busy := steady.busy.dropna()).empty:
        return pd.DataFrame()
    last = busy.ge(busy.max(axis=1) - 1e-9, axis=0)
    behind = busy.sub(busy.median(axis=1), axis=0)
    return pd.DataFrame({"last": last.div(last.sum(axis=1), axis=0).mean(), "behind": behind.mean().round(9)})


def communication(steady: SteadyState) -> pd.DataFrame:
    """Transfers `hidden` behind a worker's own work, those `exposed`, and its wait `for_others` to arrive."""
    if steady.transfers.empty:
        return pd.DataFrame()
    spans, waits = steady.spans, steady.phases["wait"].groupby("rank").mean()
    working = spans[(spans["lane"] == "main") & (spans["row"] >= 0) & (spans["phase"] != "wait")]
    moving = {rank: Intervals.of(own) for rank, own in steady.transfers.groupby("rank")}
    hidden = pd.Series(
        {
            rank: moving[rank].within(own["start"], own["end"]).sum() if rank in moving else 0.0
            for rank, own in working.groupby("rank")
        }
    )
    exposed = waits if steady.asynchronous else waits.clip(upper=steady.exposed)
    table = {"hidden": hidden / steady.steps.groupby("rank").size(), "exposed": exposed}
    return pd.DataFrame(table | {"for_others": waits - exposed}).rename_axis("rank").fillna(0).round(9)


def servers(steady: SteadyState) -> pd.DataFrame:
    """Each server's bytes a step, and the seconds for which it was working, or else its link was busy."""
    transfers = steady.transfers[steady.transfers["peer"] >= 0]
    own = steady.spans[steady.spans["role"] == "server"]
    rows = []
    for server in range(len(steady.record.info.hosts.get("server", ())) if len(transfers) else 0):
        mine = transfers[transfers["peer"] == server]
        pushes, pulls = mine[mine["phase"] == "push"], mine[mine["phase"] == "pull"]
        work = own[own["rank"] == server]
        # Through shared memory a push moves as it is summed, and that is the server's work.
        link = Intervals.of(pd.concat([mine, work])).total - (working := Intervals.of(work).total)
        totals = pushes["bytes"].sum(), pulls["bytes"].sum(), working, max(link, Intervals.of(pulls).total)
        rows.append([steady.per_step(total) for total in totals])
    return pd.DataFrame(rows, columns=["bytes_in", "bytes_out", "working", "link"]).rename_axis("server")


def staleness(steady: SteadyState) -> pd.DataFrame:
    """How many updates came between each worker's pull and its push being applied."""
    known = steady.steps[steady.steps["staleness"] >= 0]
    table = known.groupby("rank")["staleness"].agg(["mean", "max"])
    return table if table["max"].any() else table[:0]


def processes(steady: SteadyState) -> pd.DataFrame:
    """Each rank's process: cores in use, bytes of memory, the GPU's load and memory, and seconds copying."""
    info, spans = steady.record.info, steady.spans
    if spans.empty:
        return pd.DataFrame()
    rows = [(role, rank, host) for role, hosts in info.hosts.items() for rank, host in enumerate(hosts)]
    table = pd.DataFrame(rows, columns=["role", "rank", "host"]).set_index(["role", "rank"])
    if info.processes:
        table["process"] = [info.processes[role][rank] for role, rank in table.index]
    copies = spans[spans["phase"] == "copy"].astype({"role": str}).groupby(["role", "rank"])["seconds"].sum()
    copy = copies.reindex(table.index, fill_value=0.0).map(steady.per_step)
    return table.join(_usage(steady)).assign(copy=copy).dropna(axis=1, how="all")


def _usage(steady: SteadyState) -> pd.DataFrame:
    """From the last sample before the stretch to the first after it, or as near to those as there are."""
    columns, words = steady.record.columns("usage"), np.array(steady.record.words(), object)
    recent = np.flatnonzero((columns["time"] > steady.start - 1) & (columns["time"] < steady.end + 1))
    samples = pd.DataFrame({name: column[recent] for name, column in columns.items()})
    rows = {}
    for key, own in samples.assign(role=words[columns["role"][recent]]).groupby(["role", "rank"]):
        first, last = np.searchsorted(own["time"], [steady.start, steady.end])
        own = own.iloc[first:last] if last - first > 2 else own.iloc[max(first - 1, 0) : max(last + 1, 2)]
        if len(own) > 1:
            rows[key] = {
                "cpu": np.ptp(own["cpu_seconds"]) / np.ptp(own["time"]),
                "host_load": own["host_load"].iloc[1:].mean(),
                "memory": own["memory"].max(),
                "gpu_load": own["gpu_load"].mean(),
                "gpu_memory": own["gpu_memory"].where(own["gpu_memory"] >= 0).max(),
            }
    index = pd.MultiIndex.from_tuples(list(rows), names=["role", "rank"])
    return pd.DataFrame(list(rows.values()), index)


EVIDENCE: dict[str, Callable[[SteadyState], pd.DataFrame]] = {
    table.__name__: table for table in (phases, arrivals, communication, servers, staleness, processes)
}
