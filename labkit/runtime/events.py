"""What an execution tells its caller."""

from dataclasses import dataclass, field
from typing import Any

from labkit.record.checkpoint import Label, Piece
from labkit.record.events import EventBatch


@dataclass(frozen=True)
class Waiting:
    """The ranks cannot start yet. The note says why, for the user."""

    note: str


@dataclass(frozen=True)
class Placed:
    """Every rank has a place."""

    hosts: dict[str, list[str]]  # role -> each rank's host
    processes: dict[str, list[str]]  # role -> each rank's Dask worker, if ranks have processes
    cluster: dict[str, Any]  # the hardware, as plain data


@dataclass(frozen=True)
class Connected:
    """How messages travel, such as "shm+nccl". It comes again when a library is first used."""

    transport: str


@dataclass(frozen=True)
class Started:
    """The ranks have been told to run."""


@dataclass(frozen=True)
class Recorded:
    """What some ranks have recorded or printed since their last batch."""

    batch: EventBatch


@dataclass(frozen=True)
class Horizon:
    """Every rank has reported all that it did up to this time, on the run's clock."""

    time: float


@dataclass(frozen=True)
class Rescued:
    """What the surviving ranks of a job that was cut off had in memory."""

    labels: list[Label] = field(default_factory=list)  # of all of it
    pieces: list[Piece] = field(default_factory=list)  # those that the job found worth rescuing


@dataclass(frozen=True)
class Ended:
    """The ranks have stopped, for whatever reason. The next attempt's clock runs on from this `time`."""

    time: float
    rescued: Rescued


@dataclass(frozen=True)
class Finished:
    """Every rank has returned. It is the last event."""

    results: list[Any]  # the workers', by rank


Event = Waiting | Placed | Connected | Started | Recorded | Horizon | Ended | Finished
