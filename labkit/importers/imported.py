"""What the readers find in another program's files, and how it becomes a record."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from labkit.importers.intervals import Interval, subtract
from labkit.record.events import Recorder
from labkit.record.record import Record, RunInfo
from labkit.record.tables import EpochRow, MetricRow, SpanRow, StepRow

US_PER_SECOND = 1e6
NS_PER_US = 1e3
INT32_END = 2**31  # a record's columns hold nothing larger
INT64_END = 2**63
_MOST_LISTED = 9  # things named in one sentence


class Transfer(NamedTuple):
    """A collective, a push or a pull. -1 and "" stand for what the file does not say."""

    start: float
    end: float
    phase: str
    bytes: int = -1
    key: str = ""
    launches_kernel: bool = False  # it is the host's call, and the GPU does the collective later


@dataclass
class Step:
    number: int
    start: float
    end: float
    samples: int | None = None
    epoch: int = 0
    loss: float = math.nan
    lr: float = math.nan
    main: list[Interval] = field(default_factory=list)  # what the worker did, one phase at a time
    comm: list[Transfer] = field(default_factory=list)  # what its communication did meanwhile

    def clip(self, spans: list[Interval]) -> list[Interval]:
        """The parts of `spans` that lie within this step."""
        return subtract(spans, [Interval(-math.inf, self.start), Interval(self.end, math.inf)])


@dataclass
class RankSteps:
    """One rank's steps. Times are in µs, on the clock of its file."""

    path: Path
    rank: int | None
    steps: list[Step]
    host: str = ""
    world_size: int = 0  # 0 if the file does not say
    origin_ns: int = 0  # when that clock read 0
    kvstore: str | None = None
    pid: Any = None
    lacks_kernels: bool = False  # the job ran on a GPU, and the trace saw only its host
    limits: list[str] = field(default_factory=list)


class Epoch(NamedTuple):
    epoch: int
    time: float  # in seconds
    loss: float
    accuracy: float
    top_k_accuracy: float


class Metric(NamedTuple):
    rank: int
    step: int
    time: float  # in seconds
    name: str
    value: float


@dataclass
class ImportedRun:
    """A run that took place elsewhere, as far as its files tell."""

    source: str
    workers: dict[int, RankSteps]  # by rank
    limits: list[str]  # sentences on what the files cannot tell
    batch_size: int | None = None
    epochs: list[Epoch] = field(default_factory=list)
    metrics: list[Metric] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)


def to_record(run: ImportedRun, name: str) -> Record:
    workers = run.workers
    size = max(max(workers) + 1, *(worker.world_size for worker in workers.values()))
    limits = [*run.limits, *(limit for worker in workers.values() for limit in worker.limits)]
    missing = [rank for rank in range(size) if rank not in workers]
    if missing and not run.data.get("whole_job"):
        who = f"Rank {missing[0]} is" if len(missing) == 1 else f"Ranks {listed(missing)} are"
        limits.insert(0, f"{who} missing, so figures cover {len(workers)} of the {size} workers.")
    settings = {
        "name": name,
        "workers": size,
        "kvstore": commonest(worker.kvstore for worker in workers.values()),
        "batch_size": run.batch_size,
        "model": None,
        "dataset": None,
        "stragglers": [],
    }
    hosts = {"worker": [workers[rank].host if rank in workers else "" for rank in range(size)], "server": []}
    info = RunInfo(name, settings, status="finished", hosts=hosts, data=run.data, source=run.source)
    info.limits = list(dict.fromkeys(limits))
    record = Record(info)
    record.add(_rows(run).drain())
    record.end()
    return record


def _rows(run: ImportedRun) -> Recorder:
    recorder = Recorder()
    # Dates in nanoseconds do not fit a float, so the origins are subtracted as integers.
    origin = min(worker.origin_ns for worker in run.workers.values())
    ahead = {rank: (worker.origin_ns - origin) / NS_PER_US for rank, worker in run.workers.items()}
    starts = [worker.steps[0].start + ahead[rank] for rank, worker in run.workers.items() if worker.steps]
    first_start = min(starts, default=0.0)
    for rank, worker in sorted(run.workers.items()):
        zero = first_start - ahead[rank]  # the run's start, on this worker's clock
        for step in worker.steps:
            recorder.add(_step_row(rank, step, zero, run.batch_size))
            for interval in step.main:
                recorder.add(_span_row(rank, step, "main", interval, zero))
            for transfer in step.comm:
                recorder.add(_span_row(rank, step, "comm", transfer, zero, transfer.bytes, transfer.key))
    for epoch in run.epochs:
        recorder.add(EpochRow(**epoch._asdict()))
    for metric in run.metrics:
        recorder.add(MetricRow(role="worker", **metric._asdict()))
    return recorder


def _step_row(rank: int, step: Step, zero: float, batch_size: int | None) -> StepRow:
    return StepRow(
        rank=rank,
        step=step.number,
        epoch=step.epoch,
        start=(step.start - zero) / US_PER_SECOND,
        end=(step.end - zero) / US_PER_SECOND,
        samples=step.samples or batch_size or 1,
        loss=step.loss,
        lr=step.lr,
    )


def _span_row(
    rank: int, step: Step, lane: str, part: Interval | Transfer, zero: float, nbytes: int = -1, key: str = ""
) -> SpanRow:
    return SpanRow(
        role="worker",
        rank=rank,
        lane=lane,
        step=step.number,
        phase=part.phase,
        start=(part.start - zero) / US_PER_SECOND,
        end=(part.end - zero) / US_PER_SECOND,
        bytes=nbytes,
        key=key,
        peer=-1,
    )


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
    if len(words) > _MOST_LISTED:
        shown = _MOST_LISTED - 1
        words = [*words[:shown], f"{len(words) - shown} more"]
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last
