"""What the readers find, and how it becomes a record."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from labkit.importers.intervals import Span, subtract
from labkit.record.events import Recorder
from labkit.record.record import Record, RunInfo
from labkit.record.tables import EpochRow, SpanRow, StepRow


class Transfer(NamedTuple):
    start: float
    end: float
    phase: str
    bytes: int = -1
    key: str = ""


@dataclass
class Step:
    number: int
    start: float
    end: float
    samples: int | None = None
    epoch: int = 0
    loss: float = math.nan
    lr: float = math.nan
    main: list[Span] = field(default_factory=list)
    comm: list[Transfer] = field(default_factory=list)

    def clip(self, spans: list[Span]) -> list[Span]:
        return subtract(spans, [Span(-math.inf, self.start), Span(self.end, math.inf)])


@dataclass
class Worker:
    """One rank's steps. Times are in µs, on the clock of its file."""

    path: Path
    rank: int | None
    steps: list[Step]
    host: str = ""
    world_size: int = 0  # 0 if the file does not say
    origin_ns: int = 0  # when that clock read 0
    kvstore: str | None = None
    limits: list[str] = field(default_factory=list)


class Epoch(NamedTuple):
    epoch: int
    time: float  # in seconds
    loss: float
    accuracy: float
    top_k_accuracy: float


@dataclass
class Job:
    source: str
    workers: dict[int, Worker]  # by rank
    limits: list[str]
    batch_size: int | None = None
    epochs: list[Epoch] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)


def to_record(job: Job, name: str) -> Record:
    workers = job.workers
    size = max(max(workers) + 1, *(worker.world_size for worker in workers.values()))
    limits = [*job.limits, *(limit for worker in workers.values() for limit in worker.limits)]
    if missing := [rank for rank in range(size) if rank not in workers]:
        who = f"Rank {missing[0]} is" if len(missing) == 1 else f"Ranks {listed(missing)} are"
        limits.insert(0, f"{who} missing, so figures cover {len(workers)} of the {size} workers.")
    settings = {
        "name": name,
        "workers": size,
        "kvstore": commonest(worker.kvstore for worker in workers.values()),
        "batch_size": job.batch_size,
        "model": None,
        "dataset": None,
        "stragglers": [],
    }
    hosts = {"worker": [workers[rank].host if rank in workers else "" for rank in range(size)], "server": []}
    info = RunInfo(name, settings, status="finished", hosts=hosts, data=job.data, source=job.source)
    info.limits = list(dict.fromkeys(limits))
    record = Record(info)
    record.add(_rows(job).drain())
    record.end()
    return record


def _rows(job: Job) -> Recorder:
    recorder = Recorder()
    # Dates in nanoseconds do not fit a float, so the origins are subtracted as integers.
    origin = min(worker.origin_ns for worker in job.workers.values())
    ahead = {rank: (worker.origin_ns - origin) / 1e3 for rank, worker in job.workers.items()}
    first = min(worker.steps[0].start + ahead[rank] for rank, worker in job.workers.items())
    for rank, worker in sorted(job.workers.items()):
        zero = first - ahead[rank]
        for step in worker.steps:
            start, end = (step.start - zero) / 1e6, (step.end - zero) / 1e6
            samples = step.samples or job.batch_size or 1
            recorder.add(StepRow(rank, step.number, step.epoch, start, end, samples, step.loss, step.lr, -1))
            for lane, parts in ("main", [Transfer(*span) for span in step.main]), ("comm", step.comm):
                for start, end, phase, size, key in parts:
                    times = (start - zero) / 1e6, (end - zero) / 1e6
                    recorder.add(SpanRow("worker", rank, lane, step.number, phase, *times, size, key, -1))
    for epoch in job.epochs:
        recorder.add(EpochRow(*epoch))
    return recorder


def commonest(values: Iterable[Any]) -> Any:
    """The most frequent of those that are not None."""
    counts = Counter(value for value in values if value is not None)
    return counts.most_common(1)[0][0] if counts else None


def listed(things: Iterable[object]) -> str:
    """A list for a sentence.

    >>> listed("ab"), listed(range(20))
    ('a and b', '0, 1, 2, 3, 4, 5, 6, 7 and 12 more')
    """
    words = [str(thing) for thing in things]
    *others, last = words if len(words) < 10 else [*words[:8], f"{len(words) - 8} more"]
    return f"{', '.join(others)} and {last}" if others else last
