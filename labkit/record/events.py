"""The rows that ranks write, and the batches in which those travel up to the record."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.record.checkpoint import Piece
from labkit.record.tables import TABLE_OF, Row

# Each table's columns, in the order in which its rows list them. -1 and "" stand for "does not apply".
TABLES: dict[str, dict[str, str]] = {
    "steps": {
        "rank": "i4", "step": "i8", "epoch": "i4", "start": "f8", "end": "f8",
        "samples": "i4", "loss": "f8", "lr": "f8", "staleness": "i4",
    },
    "spans": {
        "role": "text", "rank": "i4", "lane": "text", "step": "i8", "phase": "text",
        "start": "f8", "end": "f8", "bytes": "i8", "key": "text", "peer": "i4",
    },
    "epochs": {"epoch": "i4", "time": "f8", "loss": "f8", "accuracy": "f8", "top_k_accuracy": "f8"},
    "updates": {
        "server": "i4", "key": "text", "offset": "i8", "size": "i8", "version": "i8",
        "rank": "i4", "step": "i8", "staleness": "i4", "time": "f8",
    },
    "metrics": {"role": "text", "rank": "i4", "step": "i8", "time": "f8", "name": "text", "value": "f8"},
    "usage": {
        "role": "text", "rank": "i4", "time": "f8", "cpu_seconds": "f8", "host_load": "f4",
        "memory": "i8", "gpu_load": "f4", "gpu_memory": "i8",
    },
    "replicas": {"rank": "i4", "step": "i8", "identical": "i1", "value": "f4"},
}  # fmt: skip

Columns = dict[str, Any]  # column name -> one-dimensional array


def column_dtype(kind: str) -> str:
    """A text column holds positions in a list of words."""
    return "i4" if kind == "text" else kind


@dataclass
class EventBatch:
    tables: dict[str, Columns] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    changes: list[dict[str, Any]] = field(default_factory=list)
    output: str = ""
    pieces: list[Piece] = field(default_factory=list)


class Recorder:
    """Collects rows as tuples, which is cheap. Any thread may append while another drains."""

    def __init__(self) -> None:
        self.rows: dict[str, deque[tuple[Any, ...]]] = {table: deque() for table in TABLES}
        self.changes: deque[dict[str, Any]] = deque()
        self.output: deque[str] = deque()  # what the ranks print
        self.pieces: deque[Piece] = deque()

    def add(self, row: Row) -> None:
        self.rows[TABLE_OF[type(row)]].append(row)

    def drain(self) -> EventBatch:
        words: dict[str, int] = {}
        tables: dict[str, Columns] = {}
        for table, kinds in TABLES.items():
            if rows := _take_all(self.rows[table]):
                tables[table] = {}
                for (name, kind), values in zip(kinds.items(), zip(*rows, strict=True), strict=True):
                    if kind == "text":
                        values = tuple([words.setdefault(word, len(words)) for word in values])
                    tables[table][name] = np.array(values, column_dtype(kind))
        output = "".join(_take_all(self.output))
        return EventBatch(tables, list(words), _take_all(self.changes), output, _take_all(self.pieces))


def _take_all(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]
