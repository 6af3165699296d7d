"""Which Dask worker, and which GPU, each rank gets."""

import warnings
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.runtime.dask.gpus import NO_CUPY
from labkit.runtime.dask.protocol import DaskWorkerInfo
from labkit.runtime.dask.survey import Survey

_MANUAL = "See docs/gpus.md."


@dataclass
class Placement:
    dask_workers: list[str]  # by address
    gpus: list[str]  # each worker's bus id; empty on CPUs
    nccl: bool


def dask_workers_needed(deployment: Deployment, can_grow: bool) -> int:
    if _servers_must_be_apart(deployment, can_grow):
        return deployment.workers + deployment.servers
    return deployment.workers


def _servers_must_be_apart(deployment: Deployment, can_grow: bool) -> bool:
    return deployment.colocate is False or (deployment.colocate == "auto" and can_grow)


def wants_gpus(deployment: Deployment, survey: Survey) -> bool | None:
    """For "auto" it depends on the whole cluster, not on what is free just now.

    None if it depends on Dask workers that were silent, which may be in the middle of importing CuPy.
    """
    if deployment.device == "cpu":
        return False
    answers = survey.answers
    if not answers:
        return None
    with_gpus = {name: info for name, info in answers.items() if info.gpus.names}
    troubles = {name: info.gpus.trouble for name, info in answers.items() if info.gpus.is_faulty}
    unknown = survey.silent if with_gpus or troubles else 0  # CuPy is on all of a cluster or on none
    insists = deployment.device == "gpu" or deployment.transport == "nccl"
    enough = 1 if insists else min(deployment.workers, len(answers) + unknown)
    if len(with_gpus) >= enough:
        _check_gpus(deployment, with_gpus, all_answered=not survey.silent)
        return True
    if len(with_gpus) + unknown >= enough:
        return None
    why = next((f"on {name}, {trouble}" for name, trouble in troubles.items()), NO_CUPY)
    if insists:
        raise RunError(f"This run needs GPUs, and no Dask worker has one that it can use ({why}). {_MANUAL}")
    if troubles:
        warnings.warn(f'The run is on CPUs: {why}. device="cpu" silences this. {_MANUAL}', stacklevel=1)
    return False


def _check_gpus(deployment: Deployment, with_gpus: dict[str, DaskWorkerInfo], all_answered: bool) -> None:
    """Refuse what no amount of waiting would allow."""
    if clashes := [info.gpus.clash for info in with_gpus.values() if info.gpus.clash]:
        warnings.warn(f"On the Dask workers, {clashes[0]}.", stacklevel=1)
    if not all_answered or len(with_gpus) < deployment.workers:
        return
    broken = {name: info.broken for name, info in with_gpus.items() if info.broken}
    if len(with_gpus) - len(broken) < deployment.workers:
        name, why = next(iter(broken.items()))
        raise RunError(f"The Dask worker at {name} must be restarted before it can use a GPU again: {why}.")
    with_nccl = [info for info in with_gpus.values() if info.gpus.nccl]
    distinct_gpus = {(info.ip, bus_id) for info in with_nccl for bus_id in info.gpus.names}
    if deployment.transport == "nccl" and min(len(with_nccl), len(distinct_gpus)) < deployment.workers:
        raise RunError('transport="nccl" needs NCCL installed, and a GPU of its own for each worker.')


def place(
    deployment: Deployment, free: dict[str, DaskWorkerInfo], on_gpus: bool, can_grow: bool
) -> Placement | None:
    """None if too few are free. Neighbouring ranks share a host where they can."""
    names = sorted(free, key=lambda name: (free[name].ip, free[name].pid, name))
    gpus = _choose_gpus(deployment, {name: free[name] for name in names}) if on_gpus else {}
    taken = [name for name in names if name in gpus or not on_gpus][: deployment.workers]
    if len(taken) < deployment.workers:
        return None
    workers = [taken[slot] for slot in deployment.rank_order or range(deployment.workers)]
    others = {name: free[name] for name in names if name not in taken}
    servers = _place_servers(deployment, workers, others, can_grow)
    if servers is None:
        return None

    one_gpu_each = len({(free[name].ip, bus_id) for name, bus_id in gpus.items()}) == deployment.workers
    nccl_possible = one_gpu_each and all(free[name].gpus.nccl for name in taken)
    if deployment.transport == "nccl" and not nccl_possible:
        return None
    nccl_wanted = deployment.transport == "nccl" or (deployment.transport == "auto" and len(workers) > 1)
    return Placement(
        dask_workers=workers + servers,
        gpus=[gpus[name] for name in workers] if on_gpus else [],
        nccl=nccl_possible and nccl_wanted,
    )


def _place_servers(
    deployment: Deployment, workers: list[str], others: dict[str, DaskWorkerInfo], can_grow: bool
) -> list[str] | None:
    """A server has no use for a GPU, so it takes a Dask worker with one only if it must be apart."""
    spare = [name for name, info in others.items() if not info.gpus.names]
    if _servers_must_be_apart(deployment, can_grow):
        spare += [name for name, info in others.items() if info.gpus.names]
        if len(spare) < deployment.servers:
            return None
    apart = [] if deployment.colocate is True else spare[: deployment.servers]
    colocated = [workers[server % len(workers)] for server in range(deployment.servers - len(apart))]
    return apart + colocated


class _Option(NamedTuple):
    dask_worker: str
    bus_id: str


def _choose_gpus(deployment: Deployment, free: dict[str, DaskWorkerInfo]) -> dict[str, str]:
    """A GPU for each of as many Dask workers as the run needs: not another run's, and the least used.

    Under dask-cuda each process's own GPU is its first; plain Dask workers all see the same list.
    """
    ours: Counter[tuple[str, str]] = Counter()  # how many of this run's workers have each (ip, bus id)

    def is_allowed(info: DaskWorkerInfo, bus_id: str) -> bool:
        if deployment.transport == "nccl" and (info.claims[bus_id] or not info.gpus.nccl):
            return False  # such a run waits, rather than share
        return not info.broken

    def drawbacks(option: _Option) -> tuple[bool, int, str, int]:
        info = free[option.dask_worker]
        theirs = info.claims[option.bus_id]
        users = theirs + ours[info.ip, option.bus_id]
        return theirs > 0, users, info.ip, info.gpus.number_of(option.bus_id)

    options = [
        _Option(name, bus_id)
        for name, info in free.items()
        for bus_id in info.gpus.names
        if is_allowed(info, bus_id)
    ]
    chosen: dict[str, str] = {}
    while options and len(chosen) < deployment.workers:
        name, bus_id = min(options, key=drawbacks)
        chosen[name] = bus_id
        ours[free[name].ip, bus_id] += 1
        options = [option for option in options if option.dask_worker != name]
    return chosen
