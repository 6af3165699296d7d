"""A run's progress as the lines of MXNet's Speedometer, which people already have scripts to read."""

import math
from collections import deque
from dataclasses import dataclass

from labkit.record.record import Record
from labkit.runs.progress import ticks
from labkit.runs.run import Run


def print_speedometer(run: Run, every: int) -> None:
    log, note = _Log(run._record, every), ""
    try:
        for _ in ticks(run):
            if run._record.info.note not in ("", note):
                print(note := run._record.info.note, flush=True)
            if lines := log.new_lines(ended=not run._record.info.live):
                print("\n".join(lines), flush=True)
    except KeyboardInterrupt:
        run._interrupt()
        raise


@dataclass
class _Stretch:
    """One worker's steps since its last line."""

    epoch: int
    start: float
    first: int = 0  # counted within the epoch
    steps: int = 0
    samples: int = 0
    loss: float = 0.0


class _Log:
    """Speed is per worker, as in MXNet. An epoch's last few steps get a line too."""

    def __init__(self, record: Record, every: int):
        self._record = record
        self._every = every
        self._read = {"steps": 0, "epochs": 0}
        self._stretches: dict[int, tuple[_Stretch, float]] = {}  # by rank, with the end of its last step
        self._held: deque[tuple[float, str]] = deque()
        self._epoch_start = 0.0

    def new_lines(self, ended: bool) -> list[str]:
        horizon = math.inf if ended else self._record.horizon
        for row in self._new_rows("steps"):
            self._add_step(*(row[name] for name in ("rank", "epoch", "start", "end", "samples", "loss")))
        for rank in list(self._stretches) if ended else ():
            self._close(rank)
        for row in self._new_rows("epochs"):
            self._add_epoch(row)
        lines = sorted(self._held, key=lambda line: line[0])  # ranks report at different times
        self._held = deque(line for line in lines if line[0] > horizon)
        return [text for time, text in lines if time <= horizon]

    def _new_rows(self, table: str) -> list[dict[str, float]]:
        columns = {
            name: column[self._read[table] :].tolist() for name, column in self._record.columns(table).items()
        }
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        self._read[table] += len(rows)
        return rows

    def _add_step(
        self, rank: float, epoch: float, start: float, end: float, samples: float, loss: float
    ) -> None:
        rank, epoch = int(rank), int(epoch)
        if rank in self._stretches and self._stretches[rank][0].epoch != epoch:
            self._close(rank)
        stretch, _ = self._stretches.get(rank, (_Stretch(epoch, start), end))
        stretch.steps += 1
        stretch.samples += int(samples)
        stretch.loss += loss * samples if samples else 0
        self._stretches[rank] = stretch, end
        if stretch.steps == self._every:
            self._close(rank)
            self._stretches[rank] = _Stretch(epoch, end, stretch.first + stretch.steps), end

    def _close(self, rank: int) -> None:
        stretch, end = self._stretches.pop(rank)
        if stretch.samples:
            batches, speed = (
                f"{stretch.first}-{stretch.first + stretch.steps}",
                stretch.samples / (end - stretch.start),
            )
            loss = "" if math.isnan(stretch.loss) else f"\tloss={stretch.loss / stretch.samples:.6f}"
            line = (
                f"Node[{rank}] Epoch[{stretch.epoch}] Batch [{batches}]\tSpeed: {speed:.2f} samples/sec{loss}"
            )
            self._held.append((end, line))

    def _add_epoch(self, row: dict[str, float]) -> None:
        lines = [f"Train-loss={row['loss']:.6f}", f"Time cost={row['time'] - self._epoch_start:.3f}"]
        if not math.isnan(row["accuracy"]):
            top_k = self._record.info.settings["top_k"]
            lines.append(f"Validation-accuracy={row['accuracy']:.6f}")
            lines.append(f"Validation-top_k_accuracy_{top_k}={row['top_k_accuracy']:.6f}")
        self._held.extend((row["time"], f"Node[0] Epoch[{row['epoch']}] {line}") for line in lines)
        self._epoch_start = row["time"]
