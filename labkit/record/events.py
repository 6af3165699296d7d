"""How rows get from a rank to the record: a `Recorder` collects them, and they travel as an `EventBatch`."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from labkit.record.checkpoint import Piece
from labkit.record.schema import Table
from labkit.record.tables import TABLE_OF, TABLES, Row

T = TypeVar("T")

Columns = dict[str, Any]  # column name -> one-dimensional array


class Output(NamedTuple):
    """Something that a rank printed, or logged at some `level`."""

    channel: str  # "stdout" or "stderr"; or with a level, the name of a logger
    text: str
    level: int | None = None
    rank: int | None = None  # given for a script's output, which the record keeps


@dataclass
class EventBatch:
    """All that has happened since the last batch."""

    tables: dict[str, Columns] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)  # text columns hold positions in this list
    changes: list[dict[str, Any]] = field(default_factory=list)
    output: list[Output] = field(default_factory=list)
    faults: list[dict[str, Any]] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    notices: list[Any] = field(default_factory=list)


class Recorder:
    """Collects rows as tuples, which is cheap. Any thread may append while another drains."""

    def __init__(self) -> None:
        self.rows: dict[str, deque[Row]] = {name: deque() for name in TABLES}
        self.changes: deque[dict[str, Any]] = deque()  # live changes of settings, as they take effect
        self.output: deque[Output] = deque()
        self.faults: deque[dict[str, Any]] = deque()  # those that have struck
        self.pieces: deque[Piece] = deque()  # of checkpoints
        self.notices: deque[Any] = deque()  # for the caller's half of the program, and not for the record

    def add(self, row: Row) -> None:
        self.rows[TABLE_OF[type(row)]].append(row)

    def drain(self) -> EventBatch:
        """Take out all that has been collected, with the rows turned into columns."""
        positions: dict[str, int] = {}  # of each word
        tables = {}
        for name, queue in self.rows.items():
            if rows := _take_all(queue):
                tables[name] = _as_columns(TABLES[name], rows, positions)
        return EventBatch(
            tables=tables,
            words=list(positions),
            output=_take_all(self.output),
            faults=_take_all(self.faults),
            changes=_take_all(self.changes),
            pieces=_take_all(self.pieces),
            notices=_take_all(self.notices),
        )


def _as_columns(table: Table, rows: list[Row], positions: dict[str, int]) -> Columns:
    """Words that are new are added to `positions`."""
    columns = {}
    values_by_column = zip(*rows, strict=True)
    for (name, column), values in zip(table.columns.items(), values_by_column, strict=True):
        if column.is_text:
            word_positions = [positions.setdefault(word, len(positions)) for word in values]
            columns[name] = np.array(word_positions, column.array_dtype)
        else:
            columns[name] = np.array(values, column.array_dtype)
    return columns


def _take_all(queue: deque[T]) -> list[T]:
    """One by one, so that nothing is lost if another thread appends meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]
