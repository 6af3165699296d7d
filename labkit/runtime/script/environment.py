"""The variables that torchrun gives each process."""

import os
import socket
from typing import Any, NamedTuple

from labkit.comm.channel import NOTHING
from labkit.comm.comm import Comm
from labkit.runtime.helper_process import THREAD_LIMITS
from labkit.runtime.script.protocol import Attempt

# Dask and the local cluster set these for their own sake. They would change a script's speed or its results.
_DASKS_OWN = (*THREAD_LIMITS, "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "PYTHONHASHSEED")
_GPUS = "CUDA_VISIBLE_DEVICES"


class _Offer(NamedTuple):
    """What each rank tells the others."""

    free_port: int
    gpus: str | None  # as its Dask worker lists them


def callers_variables() -> dict[str, str]:
    """In the caller: those of its variables that a Dask worker would not pass on."""
    return {name: os.environ[name] for name in (*THREAD_LIMITS, "PYTHONHASHSEED") if name in os.environ}


def share(comm: Comm, value: Any) -> list[Any]:
    """Every rank's `value`, which is a little plain data."""
    if comm.rank != 0:
        comm.send(NOTHING, 0, meta=value)
        return comm.recv(NOTHING, 0)
    values = [value, *(comm.recv(NOTHING, rank) for rank in range(1, comm.size))]
    for rank in range(1, comm.size):
        comm.send(NOTHING, rank, meta=values)
    return values


def environment(comm: Comm, ips: list[str], attempt: Attempt, inherited: dict[str, str]) -> dict[str, str]:
    """All ranks call this together. `ips` are their hosts' addresses."""
    own_offer = _Offer(_free_port(ips[comm.rank]), inherited.get(_GPUS))
    offers = [_Offer(*offer) for offer in share(comm, own_offer)]
    hosts = list(dict.fromkeys(comm.hosts))
    neighbours = [rank for rank in range(comm.size) if comm.hosts[rank] == comm.hosts[comm.rank]]
    values = {
        "RANK": comm.rank,
        "WORLD_SIZE": comm.size,
        "LOCAL_RANK": neighbours.index(comm.rank),
        "LOCAL_WORLD_SIZE": len(neighbours),
        "GROUP_RANK": hosts.index(comm.hosts[comm.rank]),
        "GROUP_WORLD_SIZE": len(hosts),
        "ROLE_NAME": "default",
        "ROLE_RANK": comm.rank,
        "ROLE_WORLD_SIZE": comm.size,
        "MASTER_ADDR": ips[0],
        "MASTER_PORT": offers[0].free_port,
        "TORCHELASTIC_RUN_ID": attempt.run_id,
        "TORCHELASTIC_RESTART_COUNT": attempt.restarts_used,
        "TORCHELASTIC_MAX_RESTARTS": attempt.restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # so rank 0 opens the store at which the others meet it
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": inherited.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", 1),
        "PYTHONUNBUFFERED": 1,
    }
    if comm.size > 1:
        values["OMP_NUM_THREADS"] = 1
    if gpus := common_gpus([offers[rank].gpus for rank in neighbours]):
        values[_GPUS] = gpus
    kept = {name: value for name, value in inherited.items() if name not in _DASKS_OWN}
    return kept | {name: str(value) for name, value in values.items()}


def common_gpus(lists: list[str | None]) -> str | None:
    """One list for all ranks of a host, in which each finds its own GPU at its LOCAL_RANK.

    dask-cuda and Slurm give each Dask worker a list of its own, which starts with that worker's GPU.

    >>> common_gpus(["2,3,0,1", "3,0,1,2"]), common_gpus(["0,1", "0,1"])
    ('2,3', None)
    """
    if len(set(lists)) == 1 or not all(lists):
        return None
    return ",".join(gpus.split(",")[0] for gpus in lists if gpus)


def _free_port(ip: str) -> int:
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    with socket.create_server((ip, 0), family=family) as listener:
        return listener.getsockname()[1]
