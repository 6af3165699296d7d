"""Export in the Chrome trace format, which Perfetto opens.

In that format a "process" is a group of rows, a "thread" is one row, and a "slice" is a bar on a row.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from labkit.record.atomic_files import write_atomically
from labkit.record.record import Record

if TYPE_CHECKING:
    import pandas as pd

Event = dict[str, Any]

_MICROSECONDS = 1e6  # in a second
_TICKS = 8  # in a microsecond. Eighths are exact as floats and in nanoseconds, so nesting survives rounding
_FIRST_PID = 1
_THREADS_PER_PROCESS = 10_000  # thread ids must differ across processes too
_DOES_NOT_APPLY = (-1, "")


def export_trace(record: Record, path: Path) -> None:
    """Write a process for each rank, a thread for each lane, and a mark for each live change."""
    info = record.info
    spans = record.frame("spans")
    steps = record.frame("steps")
    ranks = [(role, rank, host) for role, hosts in info.hosts.items() for rank, host in enumerate(hosts)]
    events: list[Event] = []
    for pid, (role, rank, host) in enumerate(ranks, start=_FIRST_PID):
        events.append(_metadata("process_name", pid, 0, name=f"{role} {rank} on {host}"))
        events.append(_metadata("process_sort_index", pid, 0, sort_index=pid))
        events.extend(_threads(pid, _slices_by_lane(role, rank, steps, spans)))
    events.extend(_mark(change) for change in info.changes)
    trace = {"traceEvents": events, "otherData": {"run": info.name, "clock": info.clock}}
    write_atomically(path, json.dumps(trace).encode())


def _slices_by_lane(
    role: str, rank: int, steps: "pd.DataFrame", spans: "pd.DataFrame"
) -> dict[str, list[Event]]:
    lanes: dict[str, list[Event]] = {"main": []}
    if role == "worker":
        for step in steps[steps["rank"] == rank].to_dict("records"):
            lanes["main"].append(_slice(f"step {step['step']}", step, ("samples", "lr", "staleness")))
    own_spans = spans[(spans["role"] == role) & (spans["rank"] == rank)]
    for span in own_spans.to_dict("records"):
        event = _slice(span["phase"], span, ("step", "key", "bytes", "peer"))
        lanes.setdefault(span["lane"], []).append(event)
    return lanes


def _threads(pid: int, lanes: dict[str, list[Event]]) -> Iterator[Event]:
    """The events of one rank: each thread's name, and then its slices."""
    tid = pid * _THREADS_PER_PROCESS
    for lane, slices in lanes.items():
        for number, thread in enumerate(_spread_over_threads(lane, slices), start=1):
            name = lane if number == 1 else f"{lane} {number}"
            yield _metadata("thread_name", pid, tid, name=name)
            for event in thread.slices:
                yield event | {"pid": pid, "tid": tid}
            tid += 1


class _Thread:
    """Slices that a viewer can draw on one row. They are added in order of their starts."""

    def __init__(self, may_nest: bool):
        self.slices: list[Event] = []
        self._may_nest = may_nest
        self._open_ends: list[float] = []  # of the slices that are not over yet, innermost last

    def add_if_it_fits(self, event: Event) -> bool:
        start = event["ts"]
        end = start + event["dur"]
        while self._open_ends and self._open_ends[-1] <= start:
            self._open_ends.pop()
        fits = not self._open_ends or (self._may_nest and end <= self._open_ends[-1])
        if fits:
            self.slices.append(event)
            self._open_ends.append(end)
        return fits


def _spread_over_threads(lane: str, slices: list[Event]) -> list[_Thread]:
    """A step's phases nest inside it. Transfers that overlap do not, so they spill into further threads."""
    threads: list[_Thread] = []
    outer_first = sorted(slices, key=lambda event: (event["ts"], -event["dur"]))
    for event in outer_first:
        for thread in threads:
            if thread.add_if_it_fits(event):
                break
        else:
            threads.append(_Thread(may_nest=lane == "main"))
            threads[-1].add_if_it_fits(event)
    return threads


def _metadata(kind: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}


def _slice(name: str, row: dict[Any, Any], details: tuple[str, ...]) -> Event:
    start = _microseconds(row["start"])
    end = _microseconds(row["end"])
    args = {detail: row[detail] for detail in details if row[detail] not in _DOES_NOT_APPLY}
    return {"ph": "X", "name": name, "ts": start, "dur": end - start, "args": args}


def _mark(change: dict[str, Any]) -> Event:
    """An instant event of global scope, which a viewer draws across all rows."""
    return {
        "ph": "i",
        "s": "g",
        "pid": _FIRST_PID,
        "tid": _FIRST_PID * _THREADS_PER_PROCESS,
        "ts": change["time"] * _MICROSECONDS,
        "name": "set " + ", ".join(change["settings"]),
        "args": change["settings"],
    }


def _microseconds(seconds: float) -> float:
    return round(seconds * (_MICROSECONDS * _TICKS)) / _TICKS
