"""The functions that the caller runs on Dask workers, through `Client.run`.

All but `take_seat` run on the Dask worker's event loop, so they must not block.
"""

import asyncio
import logging
import math
import os
import pickle
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
from distributed import Worker, get_worker
from distributed.comm.addressing import get_address_host

from labkit import __version__
from labkit.config.deployment import Deployment
from labkit.runtime.dask.arena import sharing_domain
from labkit.runtime.dask.cards import NO_CUPY, Cards, Claim, claims, find_cards, has_cupy
from labkit.runtime.dask.endpoint import Contact
from labkit.runtime.dask.links import Tls
from labkit.runtime.dask.mpi import world_rank
from labkit.runtime.dask.recovery import Recovery
from labkit.runtime.dask.seat import Booking, Report, Seat

_DATASETS_KEPT = 2

# By Dask worker, as several can share a process.
_seats: dict[str, tuple[Seat, asyncio.Event]] = {}
_datasets: dict[str, dict[str, Any]] = {}
_cards: dict[str, Cards] = {}
_recoveries: dict[str, Recovery] = {}


@dataclass
class Survey:
    """What a Dask worker says of itself."""

    version: str
    status: str  # "free", "busy", or Dask's own word, such as "paused"
    ip: str
    pid: int
    cores: int
    domain: str | None
    mpi_rank: int | None
    host_memory: float  # bytes to spare
    memory_limit: float
    cards: Cards
    looked: bool  # False if it has CuPy, and `labkit_find_gpus` has yet to fill in `cards`
    claims: Counter[str]  # how many workers use each of its GPUs
    broken: str  # why it cannot use them


def labkit_survey(dask_worker: Worker) -> Survey:
    logging.getLogger("distributed.worker").addFilter(_not_about_our_calls)
    status = "busy" if dask_worker.address in _seats else dask_worker.status.name.replace("running", "free")
    limit = 0.8 * (dask_worker.memory_manager.memory_limit or math.inf)  # where Dask pauses it
    cards = _cards.get(dask_worker.address, Cards(trouble=NO_CUPY))
    memory = psutil.virtual_memory().available, limit
    in_process = dask_worker.address.startswith("inproc")
    ip = "127.0.0.1" if in_process else get_address_host(dask_worker.address)
    return Survey(
        __version__,
        status,
        ip,
        os.getpid(),
        psutil.cpu_count() or 1,
        sharing_domain(),
        world_rank(),
        *memory,
        cards,
        dask_worker.address in _cards or not has_cupy(),
        claims(list(cards.names)),
        _recovery(dask_worker).broken,
    )


async def labkit_find_gpus(dask_worker: Worker) -> None:
    _cards[dask_worker.address] = await asyncio.to_thread(find_cards)


def _recovery(worker: Worker) -> Recovery:
    return _recoveries.setdefault(worker.address, Recovery(has_nanny=worker.nanny is not None))


def _not_about_our_calls(entry: logging.LogRecord) -> bool:
    """Dask would log each request for a report, several times a second."""
    return entry.levelno > logging.INFO or "'labkit_" not in entry.getMessage()


def labkit_reserve(booking: Booking, data_token: str, dask_worker: Worker) -> tuple[list[int], bool] | None:
    """Take this Dask worker if it is free. Return its ranks' ports, and whether it has the data."""
    name = dask_worker.address
    if name in _seats:
        return None
    loop, news = asyncio.get_running_loop(), asyncio.Event()
    tls = None
    if name.startswith("tls"):  # our own sockets do not inherit Dask's encryption
        security = dask_worker.security
        tls = Tls(
            security.get_connection_args("worker")["ssl_context"],
            security.get_listen_args("worker")["ssl_context"],
        )
    claim = None
    if gpu := booking.gpu:
        claim = Claim(gpu.bus_id, booking.run_id)
        if gpu.unclaimed and claims([gpu.bus_id], but_for=booking.run_id):  # a rival chose it just now
            claim.drop()
            return None

    def vacate() -> None:
        if claim:
            claim.drop()
        if _find(dask_worker, booking.run_id):
            del _seats[name]

    try:
        seat = Seat(booking, tls, lambda: loop.call_soon_threadsafe(news.set), vacate, _recovery(dask_worker))
    except Exception:
        vacate()
        raise
    _seats[name] = seat, news
    return [endpoint.listener.port for endpoint in seat.endpoints], data_token in _datasets.get(name, {})


async def labkit_keep_data(data_token: str, packed: bytes, dask_worker: Worker) -> None:
    data = await asyncio.to_thread(pickle.loads, packed)  # which may import PyTorch
    kept = list(_datasets.get(dask_worker.address, {}).items())
    _datasets[dask_worker.address] = dict([*kept, (data_token, data)][-_DATASETS_KEPT:])


def take_seat(
    run_id: str, deployment: Deployment, program: bytes, contacts: list[Contact], data_token: str
) -> bytes | None:
    """The Dask task."""
    worker = get_worker()
    if (found := _find(worker, run_id)) is None:
        return None
    data = _datasets.get(worker.address, {}).get(data_token)
    return found[0].run(deployment, program, contacts, data, worker.state.nthreads)


async def labkit_report(
    run_id: str, changes: list[dict[str, Any]], patience: float, dask_worker: Worker
) -> Report | None:
    """Renew the lease and pass on changes; answer after `patience` seconds, or sooner if a rank ends."""
    if (found := _find(dask_worker, run_id)) is None:
        return None
    seat, news = found
    seat.renew(changes)
    with suppress(TimeoutError):
        await asyncio.wait_for(news.wait(), patience)
    news.clear()
    return seat.report()


def labkit_nudge(run_id: str, dask_worker: Worker) -> None:
    """Have the open request for a report answered now, so that the next can bring a change."""
    if found := _find(dask_worker, run_id):
        found[1].set()


async def labkit_release(run_id: str, patience: float, dask_worker: Worker) -> Report | None:
    """End the run here, wait a little for the seat to be free, and return the last rows."""
    if (found := _find(dask_worker, run_id)) is None:
        return None
    seat, news = found
    seat.release()
    news.set()
    deadline = asyncio.get_running_loop().time() + patience
    while _find(dask_worker, run_id) and asyncio.get_running_loop().time() < deadline:
        await asyncio.sleep(0.005)
    return seat.report()


def _find(worker: Worker, run_id: str) -> tuple[Seat, asyncio.Event] | None:
    found = _seats.get(worker.address)
    return found if found and found[0].run_id == run_id else None
