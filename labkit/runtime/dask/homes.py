"""Which Dask worker, and which GPU, each rank gets."""

from collections import Counter
from dataclasses import dataclass

from labkit.config.settings import Deployment
from labkit.errors import RunError
from labkit.runtime.dask.desk import Survey


@dataclass
class Homes:
    names: list[str]  # the Dask worker of each address
    gpus: list[int]  # each worker's, by its number in its process; empty on CPUs
    nccl: bool


def wants_gpus(deployment: Deployment, surveys: dict[str, Survey]) -> bool:
    """For "auto" it depends on the whole cluster, not on what is free just now."""
    having = sum(bool(survey.gpus) for survey in surveys.values())
    if deployment.device == "auto" and deployment.transport != "nccl":
        return having >= min(deployment.workers, len(surveys)) > 0
    if deployment.device != "cpu" and surveys and not having:
        raise RunError("This run needs GPUs, and no Dask worker has one that CuPy can use; see docs/gpus.md.")
    return deployment.device != "cpu"


def choose(deployment: Deployment, free: dict[str, Survey], on_gpus: bool, growing: bool) -> Homes | None:
    """None if too few are free. Neighbouring ranks share a host where they can."""
    names = sorted(free, key=lambda name: (free[name].ip, free[name].pid, name))
    taken = [name for name in names if free[name].gpus or not on_gpus][: deployment.workers]
    # A server has no use for a GPU, so it takes a Dask worker with one only if told to, or if more can come.
    insist = deployment.colocate is False or (deployment.colocate == "auto" and growing)
    spare = [name for name in names if name not in taken and (insist or not free[name].gpus)]
    spare.sort(key=lambda name: bool(free[name].gpus))
    if len(taken) < deployment.workers or (insist and len(spare) < deployment.servers):
        return None
    workers = [taken[slot] for slot in deployment.rank_order or range(deployment.workers)]
    servers = [] if deployment.colocate is True else spare[: deployment.servers]
    servers += [workers[server % len(workers)] for server in range(deployment.servers - len(servers))]

    # Under dask-cuda each process's own GPU is its first; plain Dask workers all see the same list.
    users: Counter[tuple[str, str]] = Counter()
    numbers = {}
    for name in taken if on_gpus else ():
        cards = [(free[name].ip, card) for card in free[name].gpus]
        numbers[name] = cards.index(card := min(cards, key=users.__getitem__))
        users[card] += 1
    can_nccl = on_gpus and max(users.values()) == 1 and all(free[name].nccl for name in taken)
    if deployment.transport == "nccl" and not can_nccl:
        raise RunError('transport="nccl" needs NCCL installed, and a GPU of its own for each worker.')
    nccl = can_nccl and deployment.transport in ("auto", "nccl")
    return Homes(workers + servers, [numbers[name] for name in workers if on_gpus], nccl)
