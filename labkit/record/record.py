"""The record of one run. Plots, summaries and files read this and nothing else."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from labkit.record.checkpoint import Assembler, Checkpoint
from labkit.record.events import TABLES, Columns, EventBatch, column_dtype

if TYPE_CHECKING:
    import pandas as pd

_SPANS_HELD = 200_000
_ORDER = {
    "steps": ["step", "rank"],
    "spans": ["start", "role", "rank"],
    "epochs": ["epoch"],
    "updates": ["server", "key", "offset", "version"],
    "metrics": ["time", "role", "rank"],
    "usage": ["time", "role", "rank"],
    "replicas": ["step", "rank"],
}


@dataclass
class RunInfo:
    """All of a record that is not a table or a weight; plain data."""

    name: str
    settings: dict[str, Any]
    clock: str = "measured"
    status: str = "queued"
    created: str = ""
    labkit: str = ""  # the version that made the run
    owner: dict[str, Any] = field(default_factory=dict)  # the host, pid and start time of its process
    note: str = ""  # what a queued run waits for
    transport: str = ""  # what "auto" chose
    waits_for_others: str = "each step"  # or "at times", or "never"; as the store's traits say
    cluster: dict[str, Any] = field(default_factory=dict)
    hosts: dict[str, list[str]] = field(default_factory=dict)  # role -> each rank's host
    processes: dict[str, list[str]] = field(default_factory=dict)  # role -> each rank's Dask worker
    layers: list[dict[str, Any]] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    changes: list[dict[str, Any]] = field(default_factory=list)  # id, time, step, settings
    described: list[str] = field(default_factory=list)  # the settings that are saved only in words
    resumed: dict[str, int] = field(default_factory=dict)  # the step, and the samples seen, at the start
    error: dict[str, Any] | None = None
    source: str = ""  # the program that wrote it, if that was not labkit
    limits: list[str] = field(default_factory=list)  # what such a source cannot tell, in sentences

    @property
    def live(self) -> bool:
        return self.status in ("queued", "running")


class _Table:
    """Columns whose rows never move, so a view that a reader holds stays valid."""

    def __init__(self, kinds: dict[str, str]):
        self._columns = {name: np.empty(0, column_dtype(kind)) for name, kind in kinds.items()}
        self._length = 0
        self.dropped = 0  # rows before those held

    def append(self, rows: Columns) -> None:
        start, stop = self._length, self._length + len(next(iter(rows.values())))
        for name, column in self._columns.items():
            if stop > len(column):
                self._columns[name] = np.empty(stop + start // 2, column.dtype)
                self._columns[name][:start] = column[:start]
            self._columns[name][start:stop] = rows[name]
        self._length = stop

    def drop(self, rows: int) -> None:
        self._columns = {name: column[rows : self._length].copy() for name, column in self._columns.items()}
        self._length -= rows
        self.dropped += rows

    def view(self) -> Columns:
        return {name: column[: self._length] for name, column in self._columns.items()}


class Record:
    """One thread adds batches while any other reads."""

    def __init__(self, info: RunInfo):
        self.info = info
        self.weights: dict[str, Any] = {}
        self.horizon = float("inf")  # of a live run: every rank has reported all up to this time
        self._tables = {table: _Table(kinds) for table, kinds in TABLES.items()}
        self._words: dict[str, int] = {}
        self._lock = threading.Lock()
        self._assembler = Assembler(info.settings["workers"])
        self._read_spans: Callable[[], Iterable[Columns]] = list
        self.unsaved: Checkpoint | None = None  # the latest, until a journal has written it
        self.read_checkpoint: Callable[[], Checkpoint | None] = lambda: None

    def add(self, batch: EventBatch) -> None:
        with self._lock:
            codes = np.array([self._words.setdefault(word, len(self._words)) for word in batch.words], "i4")
            for table, rows in batch.tables.items():
                text = {name: codes[rows[name]] for name, kind in TABLES[table].items() if kind == "text"}
                self._tables[table].append(rows | text)
            for piece in batch.pieces:
                self.unsaved = self._assembler.add(piece) or self.unsaved
            for change in batch.changes:  # every worker reports a change; the first report stands
                if all(known["id"] != change["id"] for known in self.info.changes):
                    self.info.changes = [*self.info.changes, change]

    def columns(self, table: str) -> Columns:
        """A table without a copy, in order of arrival. Text columns hold positions in `words()`.

        Of a long run's spans, it has only the latest.
        """
        with self._lock:
            return self._tables[table].view()

    def rows_from(self, table: str, first: int) -> Columns:
        """All rows from the `first` on, read back from the disk if need be."""
        with self._lock:
            held, dropped = self._tables[table].view(), self._tables[table].dropped
        if first >= dropped:
            return {name: column[first - dropped :] for name, column in held.items()}
        parts = list(self._read_spans())
        return {
            name: np.concatenate([np.concatenate([part[name] for part in parts])[first:dropped], column])
            for name, column in held.items()
        }

    def spans_between(self, start: float, end: float) -> Columns:
        """Those that touch this time, read back from the disk if they are old."""
        columns = self.columns("spans")
        if self.count("spans") > len(columns["end"]) and start < np.median(columns["end"][:1000]):
            columns = self.rows_from("spans", 0)
        rows = np.flatnonzero((columns["end"] > start) & (columns["start"] < end))
        return {name: column[rows] for name, column in columns.items()}

    def count(self, table: str) -> int:
        with self._lock:
            return self._tables[table].dropped + len(next(iter(self._tables[table].view().values())))

    def shed_spans(self, saved: int, read: Callable[[], Iterable[Columns]]) -> None:
        """Bound a long run's memory. The first `saved` spans are on disk, where `read` finds them."""
        with self._lock:
            self._read_spans, table = read, self._tables["spans"]
            if (excess := saved - table.dropped - _SPANS_HELD) > _SPANS_HELD // 2:
                table.drop(excess)

    def checkpoint(self) -> Checkpoint | None:
        return self.unsaved or self.read_checkpoint()

    def end(self) -> None:
        self.horizon, self._assembler = float("inf"), Assembler(0)

    def words(self) -> list[str]:
        with self._lock:
            return list(self._words)

    def frame(self, table: str) -> "pd.DataFrame":
        """A copy of a table, in order of time."""
        import pandas as pd

        columns = self.rows_from(table, 0)
        words = np.array(self.words(), object)
        text = [name for name, kind in TABLES[table].items() if kind == "text"]
        frame = pd.DataFrame(columns | {name: words[columns[name]] for name in text})
        if table == "spans":
            hosts = np.empty(len(frame), object)
            for role, names in self.info.hosts.items():
                rows = (frame["role"] == role).to_numpy()
                hosts[rows] = np.array(names, object)[columns["rank"][rows]]
            frame.insert(2, "host", hosts)
        return frame.sort_values(_ORDER[table], kind="stable", ignore_index=True)


def by_rank(ranks: Any) -> list[Any]:
    """The rows of each rank that has any, in their order."""
    order = np.argsort(ranks, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(ranks[order])) + 1)
