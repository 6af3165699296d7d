"""A run's progress as the lines of MXNet's Speedometer, which people already have scripts to read."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from labkit.record.record import Record
from labkit.runs.progress import ticks
from labkit.runs.run import Run

_Row = dict[str, Any]  # of one of a record's tables, by column


def print_speedometer(run: Run, every: int) -> None:
    """Print a line for `every` so many steps of each worker, until the run has ended."""
    log = _Log(run._record, every)
    printed_note = ""
    regroups_printed = 0
    with run._stopping_if_interrupted():
        for _ in ticks(run):
            note = run._record.info.note
            if note and note != printed_note:
                print(note, flush=True)
                printed_note = note
            for regroup in run._record.info.regroups[regroups_printed:]:
                print(f"{regroup.cause} Going on from step {regroup.went_on_at}.".lstrip(), flush=True)
                regroups_printed += 1
            if lines := log.new_lines(ended=not run._record.info.live):
                print("\n".join(lines), flush=True)


class _Line(NamedTuple):
    time: float
    text: str


@dataclass
class _Batches:
    """One worker's steps since its last line. MXNet calls a step a batch."""

    epoch: int
    start: float
    end: float
    first: int = 0  # counted within the epoch
    count: int = 0
    samples: int = 0
    total_loss: float = 0.0  # over those samples

    def add(self, step: _Row) -> None:
        self.end = step["end"]
        self.count += 1
        if step["samples"]:
            self.samples += step["samples"]
            self.total_loss += step["loss"] * step["samples"]

    def following(self) -> "_Batches":
        return _Batches(self.epoch, start=self.end, end=self.end, first=self.first + self.count)

    def line(self, rank: int) -> _Line:
        speed = self.samples / (self.end - self.start)
        text = f"Node[{rank}] Epoch[{self.epoch}] Batch [{self.first}-{self.first + self.count}]"
        text += f"\tSpeed: {speed:.2f} samples/sec"
        if not math.isnan(self.total_loss):  # a Profile has no loss
            text += f"\tloss={self.total_loss / self.samples:.6f}"
        return _Line(self.end, text)


class _Log:
    """Speed is per worker, as in MXNet. An epoch's last few steps get a line too."""

    def __init__(self, record: Record, every: int):
        self._record = record
        self._every = every
        self._rows_read = {"steps": 0, "epochs": 0}
        self._batches: dict[int, _Batches] = {}  # by rank
        self._unprinted: list[_Line] = []
        self._epoch_start = 0.0

    def new_lines(self, ended: bool) -> list[str]:
        """Ranks report at different times, so a line is held until no earlier one can still come."""
        horizon = math.inf if ended else self._record.horizon
        for step in self._new_rows("steps"):
            self._add_step(step)
        if ended:
            for rank in list(self._batches):
                self._end_line(rank)
        for epoch in self._new_rows("epochs"):
            self._add_epoch(epoch)
        lines = sorted(self._unprinted, key=lambda line: line.time)
        self._unprinted = [line for line in lines if line.time > horizon]
        return [line.text for line in lines if line.time <= horizon]

    def _new_rows(self, table: str) -> list[_Row]:
        first = self._rows_read[table]
        columns = {name: column.tolist() for name, column in self._record.rows_from(table, first).items()}
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        self._rows_read[table] += len(rows)
        return rows

    def _add_step(self, step: _Row) -> None:
        rank = step["rank"]
        if rank in self._batches and self._batches[rank].epoch != step["epoch"]:
            self._end_line(rank)
        batches = self._batches.setdefault(rank, _Batches(step["epoch"], step["start"], step["end"]))
        batches.add(step)
        if batches.count == self._every:
            self._end_line(rank)
            self._batches[rank] = batches.following()

    def _end_line(self, rank: int) -> None:
        batches = self._batches.pop(rank)
        if batches.samples:
            self._unprinted.append(batches.line(rank))

    def _add_epoch(self, epoch: _Row) -> None:
        figures = [f"Train-loss={epoch['loss']:.6f}", f"Time cost={epoch['time'] - self._epoch_start:.3f}"]
        if not math.isnan(epoch["accuracy"]):
            top_k = self._record.info.settings["top_k"]
            figures.append(f"Validation-accuracy={epoch['accuracy']:.6f}")
            figures.append(f"Validation-top_k_accuracy_{top_k}={epoch['top_k_accuracy']:.6f}")
        for figure in figures:
            self._unprinted.append(_Line(epoch["time"], f"Node[0] Epoch[{epoch['epoch']}] {figure}"))
        self._epoch_start = epoch["time"]
