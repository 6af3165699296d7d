"""Which Dask worker, and which GPU, each rank gets."""

import warnings
from collections import Counter
from dataclasses import dataclass

from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.runtime.dask.cards import NO_CUPY
from labkit.runtime.dask.desk import Survey

_MANUAL = "See docs/gpus.md."


@dataclass
class Homes:
    names: list[str]  # the Dask worker of each address
    gpus: list[str]  # each worker's bus id; empty on CPUs
    nccl: bool


def wants_gpus(deployment: Deployment, surveys: dict[str, Survey], silent: int) -> bool | None:
    """For "auto" it depends on the whole cluster, not on what is free just now.

    None if it hangs on the `silent` Dask workers, which may be in the middle of importing CuPy.
    """
    if deployment.device == "cpu":
        return False
    having = [survey for survey in surveys.values() if survey.cards.names]
    troubles = {name: s.cards.trouble for name, s in surveys.items() if s.cards.trouble not in ("", NO_CUPY)}
    unknown = silent if having or troubles or not surveys else 0  # CuPy is on all of a cluster or on none
    insists = deployment.device == "gpu" or deployment.transport == "nccl"
    enough = 1 if insists else max(1, min(deployment.workers, len(surveys) + unknown))
    if len(having) >= enough:
        _check_gpus(deployment, surveys, complete=not silent)
        return True
    if len(having) + unknown >= enough or not surveys:
        return None
    why = next((f"on {name}, {trouble}" for name, trouble in troubles.items()), NO_CUPY)
    if insists:
        raise RunError(f"This run needs GPUs, and no Dask worker has one that it can use ({why}). {_MANUAL}")
    if troubles:
        warnings.warn(f'The run is on CPUs: {why}. device="cpu" silences this. {_MANUAL}', stacklevel=1)
    return False


def _check_gpus(deployment: Deployment, surveys: dict[str, Survey], complete: bool) -> None:
    """Refuse what no amount of waiting would allow."""
    having = {name: survey for name, survey in surveys.items() if survey.cards.names}
    if clash := next((survey.cards.clash for survey in having.values() if survey.cards.clash), ""):
        warnings.warn(f"On the Dask workers, {clash}.", stacklevel=1)
    if not complete or len(having) < deployment.workers:
        return
    broken = {name: survey.broken for name, survey in having.items() if survey.broken}
    if len(having) - len(broken) < deployment.workers:
        name, why = next(iter(broken.items()))
        raise RunError(f"The Dask worker at {name} must be restarted before it can use a GPU again: {why}.")
    with_nccl = [survey for survey in having.values() if survey.cards.nccl]
    cards = {(survey.ip, bus_id) for survey in with_nccl for bus_id in survey.cards.names}
    if deployment.transport == "nccl" and min(len(with_nccl), len(cards)) < deployment.workers:
        raise RunError('transport="nccl" needs NCCL installed, and a GPU of its own for each worker.')


def choose(deployment: Deployment, free: dict[str, Survey], on_gpus: bool, growing: bool) -> Homes | None:
    """None if too few are free. Neighbouring ranks share a host where they can."""
    names = sorted(free, key=lambda name: (free[name].ip, free[name].pid, name))
    gpus = _choose_gpus(deployment, {name: free[name] for name in names}) if on_gpus else {}
    taken = [name for name in names if name in gpus or not on_gpus][: deployment.workers]
    # A server has no use for a GPU, so it takes a Dask worker with one only if told to, or if more can come.
    insist = deployment.colocate is False or (deployment.colocate == "auto" and growing)
    spare = [name for name in names if name not in taken and (insist or not free[name].cards.names)]
    spare.sort(key=lambda name: bool(free[name].cards.names))
    if len(taken) < deployment.workers or (insist and len(spare) < deployment.servers):
        return None
    workers = [taken[slot] for slot in deployment.rank_order or range(deployment.workers)]
    servers = [] if deployment.colocate is True else spare[: deployment.servers]
    servers += [workers[server % len(workers)] for server in range(deployment.servers - len(servers))]

    one_each = len({(free[name].ip, bus_id) for name, bus_id in gpus.items()}) == deployment.workers
    can_nccl = one_each and all(free[name].cards.nccl for name in taken)
    if deployment.transport == "nccl" and not can_nccl:
        return None
    nccl = deployment.transport == "nccl" or (can_nccl and deployment.transport == "auto" and len(taken) > 1)
    return Homes(workers + servers, [gpus[name] for name in workers if on_gpus], nccl)


def _choose_gpus(deployment: Deployment, free: dict[str, Survey]) -> dict[str, str]:
    """A GPU for each of as many Dask workers as the run needs: not another run's, and the least used.

    Under dask-cuda each process's own GPU is its first; plain Dask workers all see the same list.
    """
    ours: Counter[tuple[str, str]] = Counter()
    options = [
        (name, bus_id) for name, survey in free.items() for bus_id in survey.cards.names if not survey.broken
    ]
    if deployment.transport == "nccl":  # which waits, rather than share
        options = [(name, card) for name, card in options if free[name].cards.nccl]
        options = [(name, card) for name, card in options if not free[name].claims[card]]

    def drawbacks(option: tuple[str, str]) -> tuple[bool, int, str, int]:
        survey, bus_id = free[option[0]], option[1]
        theirs, place = survey.claims[bus_id], list(survey.cards.names).index(bus_id)
        return theirs > 0, theirs + ours[survey.ip, bus_id], survey.ip, place

    chosen: dict[str, str] = {}
    while options and len(chosen) < deployment.workers:
        name, bus_id = min(options, key=drawbacks)
        chosen[name] = bus_id
        ours[free[name].ip, bus_id] += 1
        options = [option for option in options if option[0] != name]
    return chosen
