"""What a simulation's process tells the caller."""

from dataclasses import dataclass

from labkit.record.events import EventBatch
from labkit.runtime.deadlock import Stall
from labkit.runtime.failure import Failure


@dataclass
class Returned:
    results: list[bytes]  # the workers', pickled


@dataclass
class Deadlocked:
    stalls: list[Stall]
    finished: set[int]  # the addresses that have returned


Ending = Returned | Deadlocked | Failure


@dataclass
class Report:
    batch: EventBatch
    time: float  # virtual
    actions: int  # how many the simulator has carried out; if it stays the same, one rank is hogging it
    running: int  # the address whose code is running
    ending: Ending | None  # in the last report
