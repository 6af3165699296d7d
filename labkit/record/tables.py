"""The tables of a record. Each is declared here, and nowhere else, by the class of its rows.

To add a column, append a field with a default. To add a table, write a class under `@table`.
Recording, saving, loading, the DataFrames and docs/formats.md all follow from these classes,
and runs that were saved earlier still open.

Times are seconds since the run began. -1, NaN and "" stand for "does not apply".
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeVar

from labkit.record.schema import Flag, Float32, Float64, Int32, Int64, Table, Text, table_of

Row = tuple[Any, ...]  # an instance of one of the classes below
RowClass = TypeVar("RowClass", bound=type[Row])

TABLES: dict[str, Table] = {}  # by name
TABLE_OF: dict[type[Row], str] = {}  # the name of each row class's table


def table(name: str, sorted_by: tuple[str, ...]) -> Callable[[RowClass], RowClass]:
    """Declare the table that holds rows of this class. `sorted_by` orders its DataFrame."""

    def declare(row_class: RowClass) -> RowClass:
        TABLES[name] = table_of(row_class, sorted_by)
        TABLE_OF[row_class] = name
        return row_class

    return declare


@table("steps", sorted_by=("step", "rank"))
class StepRow(NamedTuple):
    """A row for each step of each worker."""

    rank: Annotated[Int32, "The worker"]
    step: Annotated[Int64, "The step, counted from 0"]
    epoch: Annotated[Int32, "The epoch that it belongs to"]
    start: Annotated[Float64, "When the step began"]
    end: Annotated[Float64, "When it ended"]
    samples: Annotated[Int32, "How many samples this worker trained on"]
    loss: Annotated[Float64, "Their mean loss"]
    lr: Annotated[Float64, "The learning rate"]
    staleness: Annotated[
        Int32, "How many updates came between the worker's pull and its push, on the shard that had most"
    ] = -1


@table("spans", sorted_by=("start", "role", "rank"))
class SpanRow(NamedTuple):
    """A row for each phase of work and each transfer. The DataFrame adds the rank's `host`."""

    role: Annotated[Text, "`worker` or `server`"]
    rank: Annotated[Int32, "Which worker or server"]
    lane: Annotated[
        Text,
        "`main` for the rank's own work, and `comm`, `send`, `receive` or `storage` for what goes on beside "
        "it. `recovery` and `lost` show a failure",
    ]
    step: Annotated[Int64, "The step that it belongs to"]
    phase: Annotated[Text, "What was done, such as `forward` or `push`"]
    start: Annotated[Float64, "When it began"]
    end: Annotated[Float64, "When it ended"]
    bytes: Annotated[Int64, "The size of a transfer"]
    key: Annotated[Text, "The bucket of gradients that it concerns"]
    peer: Annotated[Int32, "For a transfer, the server. For an asynchronous update, the worker"]


@table("epochs", sorted_by=("epoch",))
class EpochRow(NamedTuple):
    """A row for each epoch. A run's last row may be for part of an epoch."""

    epoch: Annotated[Int32, "The epoch, counted from 0"]
    time: Annotated[Float64, "When its validation ended"]
    loss: Annotated[Float64, "The mean training loss"]
    accuracy: Annotated[Float64, "The share of validation samples that the model gets right"]
    top_k_accuracy: Annotated[Float64, "The share whose label is among the model's `top_k` best guesses"]


@table("updates", sorted_by=("server", "key", "offset", "version"))
class UpdateRow(NamedTuple):
    """A row for each push that a shard of an asynchronous store applied."""

    server: Annotated[Int32, "The server that holds the shard"]
    key: Annotated[Text, "The bucket that the shard is part of"]
    offset: Annotated[Int64, "Where in the bucket the shard starts"]
    size: Annotated[Int64, "How many weights it has"]
    version: Annotated[Int64, "How many updates it had before this one"]
    rank: Annotated[Int32, "The worker that pushed"]
    step: Annotated[Int64, "That worker's step"]
    staleness: Annotated[Int32, "How many updates came between that worker's pull and this push"]
    time: Annotated[Float64, "When it was applied"]


@table("metrics", sorted_by=("time", "role", "rank"))
class MetricRow(NamedTuple):
    """A row for each number that a rank logged."""

    role: Annotated[Text, "`worker` or `server`"]
    rank: Annotated[Int32, "Which worker or server"]
    step: Annotated[Int64, "The step that it was on"]
    time: Annotated[Float64, "When it logged the number"]
    name: Annotated[Text, "What the number is"]
    value: Annotated[Float64, "The number"]


@table("usage", sorted_by=("time", "role", "rank"))
class UsageRow(NamedTuple):
    """A row for each look at a rank's process. A measured run takes two to five a second."""

    role: Annotated[Text, "`worker` or `server`"]
    rank: Annotated[Int32, "Which worker or server"]
    time: Annotated[Float64, "When the sample was taken"]
    cpu_seconds: Annotated[Float64, "The CPU time that the process has used so far"]
    host_load: Annotated[Float32, "How busy the host's cores were, from 0 to 1"]
    memory: Annotated[Int64, "Bytes of memory that the process holds"]
    gpu_load: Annotated[Float32, "How busy its GPU was, from 0 to 1"]
    gpu_memory: Annotated[Int64, "Bytes in use on that GPU"]


@table("replicas", sorted_by=("step", "rank"))
class ReplicaRow(NamedTuple):
    """A row for each of up to 64 weights of each worker, to show whether the replicas drift apart.

    They are read at steps 0, 2, 6, 14 and so on.
    """

    rank: Annotated[Int32, "The worker"]
    step: Annotated[Int64, "The step after which the weight was read"]
    identical: Annotated[Flag, "1 if the store promises that all workers hold the same weights"]
    value: Annotated[Float32, "The weight"]


@table("checkpoints", sorted_by=("time", "role", "rank"))
class CheckpointRow(NamedTuple):
    """A row for each rank's part in each checkpoint."""

    role: Annotated[Text, "`worker` or `server`"]
    rank: Annotated[Int32, "Which worker or server"]
    step: Annotated[Int64, "The step before which it was taken"]
    time: Annotated[Float64, "When it was due"]
    bytes: Annotated[Int64, "The size of this rank's part"]
    waiting: Annotated[Float64, "Seconds for which the rank waited for the last checkpoint to be written"]
    copying: Annotated[Float64, "Seconds for which it then stopped, to copy its state"]
    writing: Annotated[Float64, "Seconds that it took to hand the copy on, beside training"] = 0.0


@table("memory", sorted_by=("time", "rank"))
class MemoryRow(NamedTuple):
    """A row for each change in the bytes of one kind that a worker holds.

    They are counted after each pass, and at its peak.
    """

    rank: Annotated[Int32, "The worker"]
    time: Annotated[Float64, "When it was counted"]
    kind: Annotated[
        Text, "`weights`, `gradients`, `optimizer`, `activations` or `buffers`. A script also has `other`"
    ]
    bytes: Annotated[Int64, "The bytes held"]


@table("calls", sorted_by=("called", "rank"))
class CallRow(NamedTuple):
    """A row for each collective, send and receive of a script. `what_if` replays them."""

    rank: Annotated[Int32, "The worker"]
    step: Annotated[Int64, "The step that it belongs to"]
    name: Annotated[Text, "Such as `allreduce` or `send`"]
    bytes: Annotated[Int64, "The size of the whole tensor, before it is scattered or after it is gathered"]
    group: Annotated[Text, "The ranks that take part, with spaces between; empty for all"]
    peer: Annotated[Int32, "The root, or the other end, counted within the group"]
    called: Annotated[Float64, "When the script made the call"]
    waited: Annotated[Float64, "When it began to wait for the result"]


@table("stand_ins", sorted_by=("time", "rank"))
class StandInRow(NamedTuple):
    """A row for each worker of a large virtual run that was not simulated, because another did the same.

    Such a worker has rows of its own only in `steps`.
    """

    rank: Annotated[Int32, "The worker"]
    stand_in: Annotated[Int32, "The worker whose spans, memory, metrics and checkpoints stand for its own"]
    time: Annotated[Float64, "When their group of workers started"]
