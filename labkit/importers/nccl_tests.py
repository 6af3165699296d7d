"""The output of NVIDIA's nccl-tests and AMD's rccl-tests, which time a collective at a range of sizes.

#  Rank  0 Group  0 Pid   100 on   node-a device  0 [0x10] NVIDIA A100-SXM4-80GB
#       size         count      type   redop    root     time   algbw   busbw #wrong     time ...
     1048576        262144     float     sum      -1    50.00   20.97   36.70      0    49.00 ...
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from labkit.errors import DataError
from labkit.importers.files import read_text
from labkit.importers.lines import plain_lines

_SIGN = re.compile(r"algbw\s+busbw|nThread \d+ nGpus \d+")
_PROGRAM = re.compile(r"\b([a-z_]+)_perf")
_START = re.compile(r"nThread (\d{1,5}) nGpus (\d{1,5})")
_END = re.compile(r"Avg bus bandwidth")
_DEVICE = re.compile(r"Rank\s+(\d{1,6})\s.*?\bon\s+(\S+)\s+device\s+\d+\s+\[.*?\]\s*(.*)")
# Older versions lack the root, and some collectives the operation. The first time is the out-of-place one.
_ROW = re.compile(
    r"(?<![\w.])(?P<size>\d{1,15})\s+\d+\s+[a-z]\w*\s+(?:(?P<operation>[a-z]+)\s+)?(?:(?P<root>-?\d+)\s+)?"
    r"(?P<time>\d+(?:\.\d+)?(?:e\+\d+)?)\s+(?P<algbw>\d+\.\d+)\s+(?P<busbw>\d+\.\d+)\s+\S"
)
_ROUNDING = 0.005  # GB/s, of a printed bandwidth


class AllreduceTimes(NamedTuple):
    hosts: int
    gpus_per_host: int
    gpu: str  # as its driver names it
    seconds: dict[int, float]  # by the array's bytes, which rise


class _Row(NamedTuple):
    size: int
    time: float  # µs, or ms in the first version
    algbw: float  # GB/s: the size over the time
    busbw: float  # the same, times what each link carries of the array
    sums_for_all: bool  # it has an operation and no root


@dataclass
class _Table:
    program: str = ""  # such as "all_reduce", if the file names it
    gpus_a_process: int = 0
    hosts: dict[int, str] = field(default_factory=dict)  # by rank
    gpu: str = ""
    rows: list[_Row] = field(default_factory=list)

    @property
    def ranks(self) -> int:
        """With no list of devices, it is taken for one process. `is_allreduce` checks that."""
        return max(self.hosts) + 1 if self.hosts else self.gpus_a_process

    def is_allreduce(self) -> bool:
        """Only for an allreduce does each link carry 2(N-1)/N of the array."""
        largest = max(self.rows)
        if self.program not in ("", "all_reduce") or not largest.sums_for_all or self.ranks < 2:
            return False
        expected = largest.algbw * 2 * (self.ranks - 1) / self.ranks
        return math.isclose(largest.busbw, expected, abs_tol=3 * _ROUNDING)


def wrote(text: str) -> bool:
    return bool(_SIGN.search(text))


def read_allreduce_times(path: Path) -> AllreduceTimes:
    """Of a file's tables, those of an allreduce over the most GPUs. A repeated size gets its median."""
    tables = _tables(plain_lines(read_text(path).utf8.decode()))
    usable = [table for table in tables if table.is_allreduce()]
    if not usable:
        raise DataError(f"{path} {_why_unusable(tables)}.")
    widest = max(usable, key=lambda table: table.ranks)
    on_each_host = Counter(widest.hosts.values()) or Counter({"": widest.ranks})
    if len(set(on_each_host.values())) > 1 or on_each_host.total() != widest.ranks:
        raise DataError(f"{path} should list all {widest.ranks} ranks, with equally many on each host.")

    seconds = defaultdict(list)
    for table in usable:
        if (table.ranks, len(set(table.hosts.values()))) == (widest.ranks, len(set(widest.hosts.values()))):
            unit = _unit_of_time(max(table.rows))
            for row in table.rows:
                seconds[row.size].append(row.time * unit)
    medians = {size: median(seconds[size]) for size in sorted(seconds)}
    return AllreduceTimes(len(on_each_host), widest.ranks // len(on_each_host), widest.gpu, medians)


def _tables(lines: list[str]) -> list[_Table]:
    """MPI's and NCCL's own lines come between a table's, and are passed over."""
    tables = [_Table()]
    for line in lines:
        program, start, device = _PROGRAM.search(line), _START.search(line), _DEVICE.search(line)
        if tables[-1].rows and (start or device or _END.search(line) or "test starting" in line):
            tables.append(_Table())
        table = tables[-1]
        if program and not table.rows and "concluded" not in line:
            table.program = program[1]
        elif start:
            table.gpus_a_process = int(start[1]) * int(start[2])
        elif device:
            table.hosts[int(device[1])] = device[2]
            table.gpu = device[3].strip()
        elif (row := _row(line)) and row.size and row.time:
            table.rows.append(row)
    return [table for table in tables if table.rows]


def _row(line: str) -> _Row | None:
    found = _ROW.search(line)
    if not found:
        return None
    sums_for_all = found["operation"] not in (None, "none") and found["root"] in (None, "-1")
    time, algbw, busbw = map(float, found.group("time", "algbw", "busbw"))
    return _Row(int(found["size"]), time, algbw, busbw, sums_for_all)


def _unit_of_time(row: _Row) -> float:
    """The first version printed milliseconds, and no unit. Its bandwidth gives that away."""
    if_microseconds = row.size / row.time / 1e3  # GB/s
    return 1e-3 if if_microseconds > 100 * (row.algbw + _ROUNDING) else 1e-6


def _why_unusable(tables: list[_Table]) -> str:
    if not tables:
        return "has no table of nccl-tests. Save all that all_reduce_perf prints"
    if any(table.ranks == 1 and table.hosts for table in tables):
        return "timed a single GPU, and so no link. Give all_reduce_perf more with -g, or build it with MPI=1"
    if any(not table.hosts and table.program in ("", "all_reduce") for table in tables):
        return "lacks the lines under 'Using devices', which say how many GPUs and hosts were timed"
    return "has no table of an allreduce over all its ranks. Run all_reduce_perf"
