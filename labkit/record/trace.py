"""Export in the Chrome trace format, which Perfetto opens."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from labkit.record.record import Record
from labkit.record.storage import write_atomically

Event = dict[str, Any]


def export_trace(record: Record, path: Path) -> None:
    """Write a process for each rank, a thread for each lane, and a mark for each live change."""
    info = record.info
    spans, steps = record.frame("spans"), record.frame("steps")
    ranks = [(role, rank, host) for role, hosts in info.hosts.items() for rank, host in enumerate(hosts)]
    events: list[Event] = []
    for pid, (role, rank, host) in enumerate(ranks, start=1):
        events.append(_metadata("process_name", pid, 0, name=f"{role} {rank} on {host}"))
        events.append(_metadata("process_sort_index", pid, 0, sort_index=pid))
        lanes: dict[str, list[Event]] = {"main": []}
        if role == "worker":
            for step in steps[steps["rank"] == rank].to_dict("records"):
                lanes["main"].append(_slice(f"step {step['step']}", step, ("samples", "lr", "staleness")))
        for span in spans[(spans["role"] == role) & (spans["rank"] == rank)].to_dict("records"):
            event = _slice(span["phase"], span, ("step", "key", "bytes", "peer"))
            lanes.setdefault(span["lane"], []).append(event)
        rows = [row for lane, slices in lanes.items() for row in _rows(lane, slices)]
        for tid, (name, slices) in enumerate(rows, start=pid * 10_000):
            events.append(_metadata("thread_name", pid, tid, name=name))
            events.extend(event | {"pid": pid, "tid": tid} for event in slices)
    for change in info.changes:
        name = "set " + ", ".join(change["settings"])
        mark = {"ph": "i", "s": "g", "pid": 1, "tid": 10_000, "ts": change["time"] * 1e6}
        events.append(mark | {"name": name, "args": change["settings"]})
    trace = {"traceEvents": events, "otherData": {"run": info.name, "clock": info.clock}}
    write_atomically(path, json.dumps(trace).encode())


def _metadata(kind: str, pid: int, tid: int, **args: Any) -> Event:
    return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}


def _slice(name: str, row: dict[Any, Any], details: tuple[str, ...]) -> Event:
    # Eighths of a microsecond are exact both as floats and in nanoseconds, so nesting survives rounding.
    start, end = (round(row[edge] * 8e6) / 8 for edge in ("start", "end"))
    args = {detail: row[detail] for detail in details if row[detail] not in (-1, "")}
    return {"ph": "X", "name": name, "ts": start, "dur": end - start, "args": args}


def _rows(lane: str, slices: list[Event]) -> Iterator[tuple[str, list[Event]]]:
    """Viewers need a row's slices to nest, so transfers that overlap spill into further rows."""
    rows: list[tuple[list[Event], list[float]]] = []  # a row's slices, and the ends of those still open
    for event in sorted(slices, key=lambda event: (event["ts"], -event["dur"])):
        start, end = event["ts"], event["ts"] + event["dur"]
        for row, ends in rows:  # noqa: B007 (the row that fits is used below)
            while ends and ends[-1] <= start:
                ends.pop()
            if not ends or (lane == "main" and end <= ends[-1]):
                break
        else:
            row, ends = [], []
            rows.append((row, ends))
        row.append(event)
        ends.append(end)
    for number, (row, _) in enumerate(rows, start=1):
        yield (lane if number == 1 else f"{lane} {number}"), row
