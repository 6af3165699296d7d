"""What the caller and the Dask workers send each other."""

from collections import Counter
from dataclasses import dataclass, field

from labkit.config.fault import Fault
from labkit.record.checkpoint import Label
from labkit.record.events import EventBatch
from labkit.runtime.dask.gpus import GpuList
from labkit.runtime.deadlock import Stall
from labkit.runtime.failure import Failure
from labkit.runtime.surroundings import Surroundings


@dataclass
class DaskWorkerInfo:
    """What a Dask worker says of itself."""

    version: str
    status: str  # "free", "busy", or Dask's own word, such as "paused"
    ip: str
    pid: int
    cores: int
    memory_domain: str | None  # processes with the same one can share memory
    mpi_rank: int | None
    host_memory: float  # bytes to spare
    memory_limit: float
    gpus: GpuList
    gpus_known: bool  # False if it has CuPy, and `labkit_find_gpus` has yet to fill in `gpus`
    claims: Counter[str]  # how many workers use each of its GPUs
    broken: str  # why it cannot use them


@dataclass
class GpuRequest:
    bus_id: str
    number: int  # in the Dask worker's process
    unclaimed: bool  # it was chosen as one that no other run has
    timeout: float  # seconds, for each call to NCCL


@dataclass
class ReserveRequest:
    """What a run asks of one Dask worker."""

    run_id: str
    addresses: list[int]  # of the ranks that it is to run; its worker, if it has one, comes first
    workers: int
    hosts: list[int]  # by address, for the whole run
    ip: str
    secret: bytes = field(repr=False)
    shares_memory: bool
    gpu: GpuRequest | None  # its worker's
    data_token: str
    time: float | None  # on the run's clock, if an earlier attempt has started that
    lease: float  # seconds for which the ranks go on without hearing from the caller
    faults: tuple[Fault, ...]
    surroundings: Surroundings | None  # None in the caller's own process


@dataclass
class ReserveReply:
    ports: dict[int, int]  # by address
    has_data: bool


@dataclass
class RankState:
    finished: bool
    waiting: bool  # its main lane is blocked
    stalls: list[Stall]  # filled in only while nothing is happening
    frames_sent: dict[int, int]  # by peer
    frames_received: dict[int, int]
    may_still_send: bool  # even if it has finished


@dataclass
class Report:
    """What has happened on one Dask worker since its last report."""

    batch: EventBatch
    time: float  # on the run's clock
    active: bool  # rows were recorded, or bytes arrived
    ranks: dict[int, RankState]  # by address
    failure: Failure | None
    libraries_used: set[str]
    held: list[Label]  # what the ranks had in memory, once they have stopped
