"""What the caller and a simulation's process tell each other."""

from dataclasses import dataclass
from typing import NamedTuple

from labkit.config.cluster import VirtualCluster
from labkit.record.events import EventBatch
from labkit.runtime.deadlock import Stall
from labkit.runtime.events import Rescued
from labkit.runtime.failure import Failure, RankError, blame
from labkit.runtime.job import Job


@dataclass
class History:
    """What a run's earlier attempts have done to its virtual cluster."""

    attempts: int = 0
    time: float = 0.0  # at which the next begins
    lost_slots: frozenset[int] = frozenset()  # GPUs, numbered host by host


class Play(NamedTuple):
    job: Job
    cluster: VirtualCluster
    history: History


@dataclass
class Abort:
    """An order to end the job wherever it is, and also the ending that follows."""


@dataclass
class Loss:
    """A rank died or froze at this `time`, and that has now been noticed."""

    address: int
    what: str
    time: float

    def error(self, workers: int) -> RankError:
        error = blame(self.address, workers, self.what, lost=True)
        error.last_seen = self.time
        error.on_purpose = True
        return error


@dataclass
class Returned:
    results: list[bytes]  # the workers', pickled


@dataclass
class Deadlocked:
    stalls: list[Stall]
    finished: set[int]  # the addresses that have returned


Ending = Returned | Deadlocked | Failure | Loss | Abort


@dataclass
class Report:
    batch: EventBatch
    time: float  # virtual
    actions: int  # how many the simulator has carried out; if it stays the same, one rank is hogging it
    running: int  # the address whose code is running
    ending: Ending | None  # in the last report
    rescued: Rescued | None = None
    dead: frozenset[int] = frozenset()  # addresses, noticed or not
