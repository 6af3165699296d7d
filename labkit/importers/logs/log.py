"""What a log says, whichever program wrote it."""

import math
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

Place = tuple[int, float]  # how far training has come: the epoch, and the batch


@dataclass
class Reading:
    """A report on the batches since the one before. None stands for what the log does not say."""

    batch: int  # the last of them, counted within the epoch or from the job's start
    epoch: int = 0
    first: int | None = None  # where its range of batches starts
    speed: float | None = None  # samples a second
    batch_seconds: float | None = None  # for a log that times its batches instead
    batch_size: float | None = None
    rank: int | None = None
    time: datetime | None = None  # when it was printed
    metrics: dict[str, float] = field(default_factory=dict)  # "loss" and "lr" are among them

    @property
    def place(self) -> Place:
        return self.epoch, self.batch


@dataclass
class Score:
    """What one worker reported of a whole epoch, or of a validation."""

    stage: str  # "train" or "validation"
    metrics: dict[str, float]  # such as "loss", "accuracy", "top_k_accuracy", and an epoch's "seconds"
    epoch: int = 0
    batch: float = math.inf  # by default, after the epoch's last
    rank: int | None = None
    time: datetime | None = None

    @property
    def place(self) -> Place:
        return self.epoch, self.batch


@dataclass
class Log:
    path: Path
    source: str  # its format's name
    of_whole_job: bool = False  # its figures are for all workers together, and not for each
    has_epochs: bool = True
    workers: int | None = None  # if it states their number
    readings: list[Reading] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    garbled: list[int] = field(default_factory=list)  # the lines, from 1, whose figures cannot be read
    limits: list[str] = field(default_factory=list)
