"""Too few cores for the processes that want them. Only a measured run can have this.

CPU use is counted in cores: a process that computes for half of the time uses 0.5.
"""

import math

import pandas as pd

from labkit.analysis import evidence
from labkit.analysis.finding import Finding, about
from labkit.analysis.stages import bubble_share, effective_micro_batches
from labkit.analysis.steady import SteadyState
from labkit.errors import counted

_FULL = 0.8  # the share of a host's cores that is in use, by any program
_FULL_OF_RANKS = 0.7  # the share that the run's own ranks use, if they are crowding each other
_OTHER_PROGRAMS = 0.5  # cores that other programs must use to be blamed
_LEAST_SPEEDUP = 1.2  # from more cores


def contention(steady: SteadyState) -> Finding | None:
    """The finding for the host on which waiting for a core costs most."""
    ranks = evidence.processes(steady)
    if "cpu" not in ranks:
        return None
    # Ranks that share a process each report all of its use, so count it once.
    processes = ranks.dropna(subset="cpu").reset_index().drop_duplicates("process")
    by_host = [_on_host(steady, str(host), own) for host, own in processes.groupby("host")]
    findings = [finding for finding in by_host if finding]
    return max(findings, key=lambda finding: finding.speedup, default=None)


def _on_host(steady: SteadyState, host: str, processes: pd.DataFrame) -> Finding | None:
    info = steady.record.info
    cores = info.cluster["cores"][host]
    used_by_ranks = processes["cpu"].sum()
    used_by_others = 0.0
    if "host_load" in processes:
        used_by_others = max(processes["host_load"].mean() * cores - used_by_ranks, 0)
    workers = processes[processes["role"] == "worker"]
    if workers.empty or used_by_ranks + used_by_others < _FULL * cores:
        return None

    computes_on_cpu = bool(info.data) and not info.cluster.get("gpus")  # a Profile has no data, and sleeps
    if len(processes) > cores and used_by_ranks > _FULL_OF_RANKS * cores:
        speedup = _speedup_with_a_core_each(steady, processes)
    elif used_by_others > _OTHER_PROGRAMS and computes_on_cpu:
        speedup = _speedup_without_other_programs(steady, workers)
    else:
        return None
    demand_a_core = (len(processes) + used_by_others) / cores
    speedup = min(speedup, demand_a_core)
    if math.isnan(speedup) or speedup < _LEAST_SPEEDUP:
        return None

    sharing = f"{len(processes)} busy processes share" if len(processes) > 1 else "One busy process runs on"
    others = ""
    if used_by_others > _OTHER_PROGRAMS:
        others = f", and other programs take {used_by_others:.1f} of them"
    sentence = (
        f"{sharing} {counted(cores, 'core')} on {host}{others}, so measured times include "
        f"waiting for a core; a core each gives {about(speedup)}."
    )
    notes = ["A virtual cluster gives every rank its own machine."]
    return Finding("contention", speedup, sentence, notes=notes)


def _speedup_with_a_core_each(steady: SteadyState, processes: pd.DataFrame) -> float:
    """A step would shrink to the CPU time of one worker and one server."""
    busiest = processes.groupby("role")["cpu"].max()
    worker = busiest["worker"]
    server = busiest.get("server", 0)
    # In step, a worker waits while the server works. Otherwise the two work side by side.
    share_of_step = worker + server if steady.in_step else max(worker, server)
    bubble = bubble_share(steady.layout.pipeline, effective_micro_batches(steady))  # which no core would fill
    return (1 - bubble) / share_of_step


def _speedup_without_other_programs(steady: SteadyState, workers: pd.DataFrame) -> float:
    """Computing that took longer than the CPU time it got was waiting for a core.

    A rank that sleeps looks the same, so go by the rank that suffers least.
    """
    passes = steady.phases.reindex(columns=["forward", "backward"]).sum(axis=1)
    share_computing = passes.groupby("rank").mean() / steady.lengths
    share_on_a_core = workers.set_index("rank")["cpu"]
    return (share_computing / share_on_a_core).min()
