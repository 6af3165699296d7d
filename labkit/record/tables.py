"""The rows of a record's tables. -1 and "" stand for "does not apply"."""

from typing import NamedTuple


class StepRow(NamedTuple):
    rank: int
    step: int
    epoch: int
    start: float
    end: float
    samples: int
    loss: float
    lr: float
    staleness: int = -1


class SpanRow(NamedTuple):
    role: str
    rank: int
    lane: str
    step: int
    phase: str
    start: float
    end: float
    bytes: int
    key: str
    peer: int


class EpochRow(NamedTuple):
    epoch: int
    time: float
    loss: float
    accuracy: float
    top_k_accuracy: float


class UpdateRow(NamedTuple):
    server: int
    key: str
    offset: int
    size: int
    version: int
    rank: int
    step: int
    staleness: int
    time: float


class MetricRow(NamedTuple):
    role: str
    rank: int
    step: int
    time: float
    name: str
    value: float


class UsageRow(NamedTuple):
    role: str
    rank: int
    time: float
    cpu_seconds: float
    host_load: float
    memory: int
    gpu_load: float
    gpu_memory: int


class ReplicaRow(NamedTuple):
    rank: int
    step: int
    identical: bool
    value: float


Row = StepRow | SpanRow | EpochRow | UpdateRow | MetricRow | UsageRow | ReplicaRow
TABLE_OF: dict[type, str] = {
    StepRow: "steps",
    SpanRow: "spans",
    EpochRow: "epochs",
    UpdateRow: "updates",
    MetricRow: "metrics",
    UsageRow: "usage",
    ReplicaRow: "replicas",
}
