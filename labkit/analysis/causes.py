"""What slows all workers alike: their input, the exchange, a server, or too few cores."""

import pandas as pd

from labkit.analysis import evidence
from labkit.analysis.finding import Finding, about, gain
from labkit.analysis.intervals import Intervals
from labkit.analysis.steady import SteadyState, largest
from labkit.analysis.summary import duration
from labkit.errors import counted

_LARGE = 0.15  # of a step
_CROWDED = 1.2  # the least speedup from more cores that is called contention
_COMPUTING = ["forward", "backward"]


def slow_input(steady: SteadyState) -> Finding | None:
    if "data" not in steady.phases:
        return None
    reading = steady.phases["data"].groupby("rank").mean().quantile(0.5, "lower")
    if reading < _LARGE * steady.step:
        return None
    speedup = gain(steady.step, reading)
    sentence = (
        f"Workers spend {duration(reading)} of a {duration(steady.step)} step waiting for data; "
        f"with their batches ready the gain is {about(speedup)}."
    )
    return Finding("input", speedup, sentence, phase="data")


def slow_exchange(steady: SteadyState) -> Finding | None:
    """Whose fault the exposed wait is: a server's work, a server's link, or the network at large."""
    if steady.alone or steady.exposed < _LARGE * steady.step:
        return None
    waiting = f"Workers wait {duration(steady.exposed)} of a {duration(steady.step)} step"
    if len(servers := evidence.servers(steady)):
        found = _server_work(steady, servers, waiting) or _slow_link(steady, waiting)
        if found := found or _server_link(steady, servers, waiting):
            return found
    speedup = gain(steady.step, steady.exposed)
    totals = steady.transfers.groupby("phase", observed=True)["seconds"].sum()
    sentence = f"{waiting} for communication that no computing hides; hiding it gives {about(speedup)}."
    finding = Finding("communication", speedup, sentence, phase=str(totals.idxmax()) if len(totals) else None)
    if len(table := evidence.communication(steady)) and table["hidden"].max() < 0.05 * steady.exposed:
        finding.notes.append("Almost none of it overlaps the backward pass: see overlap and bucket_mb.")
    return finding


def _server_work(steady: SteadyState, servers: pd.DataFrame, waiting: str) -> Finding | None:
    server = largest(servers["working"])
    working, others = servers["working"][server], servers["working"].drop(server)
    if working < max(servers["link"].max(), steady.exposed / 2):
        return None
    alone = len(others) and working > 2 * others.median()
    speedup = gain(steady.step, min(steady.exposed, working - (others.median() if alone else 0)))
    against = f" against {duration(others.median())} elsewhere" if alone else ""
    sentence = (
        f"{waiting}, mostly for server {server}, whose sums and updates take {duration(working)}{against}; "
        f"fixing that gives {about(speedup)}."
    )
    return Finding("server", speedup, sentence, server, "update", _imbalance(servers))


def _server_link(steady: SteadyState, servers: pd.DataFrame, waiting: str) -> Finding | None:
    """A server's link is the bottleneck when it carries far more than a worker's host does."""
    hosts, loads = steady.record.info.hosts["worker"], servers["bytes_in"] + servers["bytes_out"]
    server = largest(loads)
    if (ratio := loads[server] / (loads.sum() / len(set(hosts)))) <= 2.1:
        return None
    # Asynchronous pushes and pulls use the link's two directions at once, but a worker still waits for both.
    left = (steady.exposed if steady.in_step else 2 * servers["link"][server]) / ratio
    speedup = gain(steady.step, max(steady.exposed - left, 0))
    megabytes = f"{loads[server] / 1e6:{',.0f' if loads[server] > 1e7 else '.2g'}} MB"
    sentence = (
        f"{waiting} for the link of server {server}, which carries {megabytes}, {ratio:.1f} times as much "
        f"as a worker's host; spreading that over {len(set(hosts))} servers gives {about(speedup)}."
    )
    return Finding("server", speedup, sentence, server, "push", _imbalance(servers))


def _imbalance(servers: pd.DataFrame) -> list[str]:
    share = servers["bytes_out"].max() / max(servers["bytes_out"].sum(), 1)
    if share < 1.5 / len(servers):
        return []
    return [f"One of {len(servers)} servers holds {share:.0%} of the weights: see placement."]


def _slow_link(steady: SteadyState, waiting: str) -> Finding | None:
    """Pulls leave a synchronous server for all workers at once, so one that lags has a slower way."""
    pulls = steady.transfers[steady.transfers["phase"] == "pull"]
    hosts = steady.record.info.hosts["worker"]
    paces = pd.Series(
        {rank: Intervals.of(own).total / own["bytes"].sum() for rank, own in pulls.groupby("rank")}
    )
    if len(paces) < 3 or len(set(hosts)) < len(hosts) or not steady.in_step:
        return None
    rank = largest(paces)
    if (ratio := paces[rank] / paces.drop(rank).max()) < 1.5:
        return None
    speedup = gain(steady.step, steady.exposed * (1 - 1 / ratio))
    sentence = (
        f"{waiting} for communication, and rank {rank}'s transfers take {ratio:.1f} times as long as any "
        f"other's; mending its link gives {about(speedup)}."
    )
    return Finding("communication", speedup, sentence, rank, "pull")


def contention(steady: SteadyState) -> Finding | None:
    """More busy processes than cores, on the host where that costs most. Only a measured run can have it."""
    table = evidence.processes(steady)
    if "cpu" not in table:
        return None
    table = table.dropna(subset="cpu").reset_index().drop_duplicates("process")
    found = [_crowding(steady, str(host), own) for host, own in table.groupby("host")]
    return max(filter(None, found), key=lambda finding: finding.speedup, default=None)


def _crowding(steady: SteadyState, host: str, ranks: pd.DataFrame) -> Finding | None:
    info, workers = steady.record.info, ranks[ranks["role"] == "worker"]
    cores, ours = info.cluster["cores"][host], ranks["cpu"].sum()
    foreign = max(ranks["host_load"].mean() * cores - ours, 0) if "host_load" in ranks else 0.0
    if workers.empty or ours + foreign < 0.8 * cores:
        return None
    if len(ranks) > cores and ours > 0.7 * cores:
        # With a core each, a step would take the CPU time of one worker, and of a server that it waits for.
        serving = ranks["cpu"][ranks["role"] == "server"].max() if len(workers) < len(ranks) else 0
        speedup = 1 / max(workers["cpu"].max() + serving * steady.in_step, serving)
    elif foreign > 0.5 and info.data and not info.cluster.get("gpus"):
        # Computing that took longer than the CPU time it got was waiting for a core. A sleeping rank looks
        # the same, so go by the rank that suffers least.
        computing = (
            steady.phases.reindex(columns=_COMPUTING).sum(axis=1).groupby("rank").mean() / steady.lengths
        )
        speedup = (computing / workers.set_index("rank")["cpu"]).min()
    else:
        return None
    if not (speedup := min(speedup, (len(ranks) + foreign) / cores)) >= _CROWDED:
        return None
    others = f", and other programs take {foreign:.1f} of them" if foreign > 0.5 else ""
    sharing = f"{len(ranks)} busy processes share" if len(ranks) > 1 else "One busy process runs on"
    sentence = (
        f"{sharing} {counted(cores, 'core')} on {host}{others}, so measured times include "
        f"waiting for a core; a core each gives {about(speedup)}."
    )
    return Finding(
        "contention", speedup, sentence, notes=["A virtual cluster gives every rank its own machine."]
    )
