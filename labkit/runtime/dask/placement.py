"""Choosing Dask workers for a run's ranks, and reserving them all or none.

Dask has no gang scheduling: left to itself, it would start half a run and let that wait for the rest.
"""

import random
import secrets
import time
from collections import Counter
from collections.abc import Callable, Generator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

from labkit import __version__
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.record.record import Record, RunInfo
from labkit.runtime.dask import desk
from labkit.runtime.dask.calls import TICK, Calls, patiently, succeeded
from labkit.runtime.dask.endpoint import Contact
from labkit.runtime.dask.homes import Homes, choose, wants_gpus
from labkit.runtime.dask.queue import Ticket
from labkit.runtime.dask.seat import Booking, GpuBooking, Report
from labkit.runtime.job import Job

_ANSWER_TIME = 10  # seconds for a Dask worker to answer a quick call
_IMPORT_TIME = 120  # seconds, at the least, for a Dask worker to import CuPy
_RELEASE_TIME = 2  # seconds for a seat to clear up


@dataclass
class Placement:
    run_id: str
    seats: dict[str, list[int]]  # Dask worker -> the addresses of its ranks
    contacts: list[Contact]  # by address
    lacking_data: list[str]


def dask_workers_needed(deployment: Deployment, growing: bool) -> int:
    apart = deployment.colocate is False or (deployment.colocate == "auto" and growing)
    return deployment.workers + deployment.servers if apart else deployment.workers


def reserve(
    calls: Calls, job: Job, record: Record, grow: Callable[[int], None] | None
) -> Generator[None, None, Placement]:
    """Wait until enough Dask workers are free, and take them. `grow` enlarges a cluster that can be."""
    deployment = job.deployment
    needed = dask_workers_needed(deployment, growing=grow is not None)
    deadline = time.monotonic() + max(deployment.queue_timeout, 60 if grow else 0)
    ticket = Ticket(calls, needed)
    try:
        while True:
            if ahead := 0 if grow else (yield from _answer(ticket.renew(), deployment.timeout)):
                need = f"its turn: it is number {ahead + 1} in the queue"
            else:
                surveys, silent = yield from _survey(calls, job)
                if unseen := [
                    name for name, s in surveys.items() if deployment.device != "cpu" and not s.looked
                ]:
                    deadline += yield from _find_gpus(calls, unseen, record, deployment.timeout)
                    continue
                free = {name: survey for name, survey in surveys.items() if survey.status == "free"}
                on_gpus = wants_gpus(deployment, surveys, silent)
                homes = None if on_gpus is None else choose(deployment, free, on_gpus, grow is not None)
                if homes and (placement := (yield from _book(calls, job, record, free, homes))):
                    record.info.note = ""
                    return placement
                if grow:
                    grow(len(surveys) - len(free) + needed)
                what = f"{needed} Dask workers" + " with GPUs" * bool(on_gpus)
                offer = _count(surveys, silent, on_gpus)
                need = f"{what}: it is first in the queue, and the cluster has {offer}"
            record.info.note = f"starting {needed} local Dask workers" if grow else f"waiting for {need}"
            if time.monotonic() > deadline:
                raise RunError(
                    f"After queue_timeout={deployment.queue_timeout:g} s the run still needs {need}."
                )
            time.sleep(TICK * random.uniform(0.5, 1 if grow else 3))  # so that rivals do not collide again
            yield
    finally:
        if not grow:
            ticket.give_up()


def _count(surveys: dict[str, desk.Survey], silent: int, on_gpus: bool | None) -> str:
    counts = Counter(silent=silent)
    for survey in surveys.values():
        if survey.status != "free" or not on_gpus:
            counts[survey.status] += 1
        elif survey.broken or not survey.cards.names:
            counts["without a GPU"] += 1
        elif len(survey.claims) == len(survey.cards.names):
            counts["whose GPUs other runs are using"] += 1
        else:
            counts["free"] += 1
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()) if count) or "none"


def _answer(call: futures.Future[Any], timeout: float) -> Generator[None, None, Any]:
    yield from patiently([call], timeout)
    if not succeeded(call):
        raise RunError("The Dask scheduler does not answer.")
    return call.result()


def _find_gpus(
    calls: Calls, names: list[str], record: Record, timeout: float
) -> Generator[None, None, float]:
    """Have these Dask workers import CuPy, and return the seconds that it took."""
    record.info.note = "looking for GPUs"
    began, patience = time.monotonic(), max(timeout, _IMPORT_TIME)
    asked = {name: calls.on(name, desk.labkit_find_gpus) for name in names}
    yield from patiently(asked.values(), patience)
    for name, call in asked.items():
        if call.cancelled():
            raise RunError(
                f"The Dask worker at {name} is still importing CuPy after {patience:g} s. "
                'Raise timeout, or use device="cpu".'
            )
        if not succeeded(call) and not isinstance(call.exception(), OSError):  # one that died is passed over
            raise RunError(f"The Dask worker at {name} failed to look for GPUs ({call.exception()!r}).")
    return time.monotonic() - began


def _survey(calls: Calls, job: Job) -> Generator[None, None, tuple[dict[str, desk.Survey], int]]:
    """What the Dask workers say of themselves, and how many do not answer."""
    members = yield from _answer(calls.members(), job.deployment.timeout)
    asked = {name: calls.on(name, desk.labkit_survey) for name in members if name in (job.only_on or members)}
    yield from patiently(asked.values(), _ANSWER_TIME / 2)
    surveys = {}
    for name, call in asked.items():
        if succeeded(call) and call.result().version == __version__:
            surveys[name] = call.result()
        elif succeeded(call) or (not call.cancelled() and not isinstance(call.exception(), OSError)):
            found = f"labkit {call.result().version}" if succeeded(call) else repr(call.exception())
            raise RunError(
                f"The Dask worker at {name} needs labkit {__version__}, and answered with {found}."
            )
    return surveys, sum(call.cancelled() for call in asked.values())


def _book(
    calls: Calls, job: Job, record: Record, free: dict[str, desk.Survey], chosen: Homes
) -> Generator[None, None, Placement | None]:
    deployment = job.deployment
    homes = chosen.names
    ips = [free[home].ip for home in homes]
    # One machine can hold several hosts, in containers or network namespaces. They must use the network.
    domains = [
        f"{free[home].domain} {ip}" if free[home].domain and deployment.transport != "tcp" else None
        for home, ip in zip(homes, ips, strict=True)
    ]
    one_domain = len(set(domains)) == 1 and None not in domains
    if deployment.transport == "shm" and not one_domain:
        raise RunError('transport="shm" needs all ranks on one Linux host, as one user. Use "auto" or "tcp".')

    mpi = deployment.transport == "mpi"
    if mpi and any(free[home].mpi_rank is None for home in homes[: deployment.workers]):
        raise RunError('transport="mpi" needs Dask workers that dask-mpi has started; see docs/clusters.md.')
    if not chosen.gpus:  # CuPy says so itself, and at once, when a GPU is too small
        _check_memory(job, homes, free)

    run_id, secret = secrets.token_hex(8), secrets.token_bytes(32)
    hosts = [list(dict.fromkeys(ips)).index(ip) for ip in ips]
    seats = {home: [address for address, name in enumerate(homes) if name == home] for home in homes}
    asked = {}
    for home, addresses in seats.items():
        shared = domains[addresses[0]] is not None
        gpu = None
        if addresses[0] < len(chosen.gpus):
            bus_id = chosen.gpus[addresses[0]]
            number = list(free[home].cards.names).index(bus_id)
            gpu = GpuBooking(bus_id, number, not free[home].claims[bus_id], deployment.timeout)
        booking = Booking(run_id, addresses, deployment.workers, hosts, free[home].ip, secret, shared, gpu)
        asked[home] = calls.on(home, desk.labkit_reserve, booking, job.data_token)
    booked = False
    try:
        yield from patiently(asked.values(), _ANSWER_TIME)
        booked = all(succeeded(call) and call.result() for call in asked.values())
    finally:
        if not booked:
            release(calls, run_id, list(seats))
    if not booked:
        return None

    ports = {a: port for home in seats for a, port in zip(seats[home], asked[home].result()[0], strict=True)}
    contacts = [
        Contact(
            ips[a], ports[a], free[home].pid, domains[a], free[home].mpi_rank if mpi else None, chosen.nccl
        )
        for a, home in enumerate(homes)
    ]
    _describe(record.info, job, chosen, free, domains)
    lacking = [home for home in homes[: deployment.workers] if job.data_token and not asked[home].result()[1]]
    return Placement(run_id, seats, contacts, lacking)


def _describe(
    info: RunInfo, job: Job, chosen: Homes, free: dict[str, desk.Survey], domains: list[str | None]
) -> None:
    homes, n = chosen.names, job.deployment.workers
    ips, one_domain = [free[home].ip for home in homes], len(set(domains)) == 1 and None not in domains
    some_share = any(domain and domains.count(domain) > 1 for domain in domains)
    info.transport = "shm" if one_domain else "shm+tcp" if some_share else "tcp"
    info.transport += "+tls" * (homes[0].startswith("tls") and not one_domain)
    info.hosts = {"worker": ips[:n], "server": ips[n:]}
    info.processes = {"worker": homes[:n], "server": homes[n:]}
    info.cluster = {"cores": {free[home].ip: free[home].cores for home in homes}}
    gpus = [(free[home], bus_id) for home, bus_id in zip(homes, chosen.gpus, strict=False)]
    info.cluster["gpus"] = [(bus_id, survey.cards.names[bus_id]) for survey, bus_id in gpus]
    if any(survey.claims[bus_id] for survey, bus_id in gpus):
        info.cluster["sharing"] = "shared with another run"
    elif len({(survey.ip, bus_id) for survey, bus_id in gpus}) < len(gpus):
        info.cluster["sharing"] = "shared among its workers"


def _check_memory(job: Job, homes: list[str], free: dict[str, desk.Survey]) -> None:
    """Dask would pause a Dask worker that passed its limit, and a full host would kill it."""
    needs: Counter[str] = Counter()
    for address, home in enumerate(homes):
        needs.update(dict.fromkeys((home, free[home].ip), int(job.memory[address >= job.deployment.workers])))
    for home in homes:
        for place, room in (home, free[home].memory_limit), (free[home].ip, free[home].host_memory):
            if needs[place] > room:
                raise RunError(
                    f"The model is too large: it needs at least {needs[place] / 1e9:.2f} GB on {place}, "
                    f"which has {room / 1e9:.2f} GB to spare."
                )


def release(calls: Calls, run_id: str, names: list[str]) -> list[futures.Future[Report | None]]:
    """End the run on these Dask workers. One that does not answer will end it when its lease runs out."""
    asked = [calls.on(name, desk.labkit_release, run_id, _RELEASE_TIME) for name in names]
    futures.wait(asked, _RELEASE_TIME + 0.5)
    return asked
