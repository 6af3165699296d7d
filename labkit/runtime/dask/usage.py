"""Samples of what a Dask worker's process, host and GPU are doing, for the `usage` table."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from labkit.comm.context import RankContext
from labkit.record.tables import UsageRow

_IDLE = ("idle", "iowait")
_COUNTED_TWICE = ("guest", "guest_nice")  # Linux includes them in the user's time


class _CpuSeconds(NamedTuple):
    """Of all the host's cores, since it started."""

    idle: float
    total: float


class UsageMeter:
    def __init__(self, bus_id: str | None):
        self._process = psutil.Process()
        self._bus_id = bus_id  # of its GPU
        self._last_cpu_seconds = _host_cpu_seconds()

    def sample(self, now: float, ranks: Sequence[RankContext]) -> list[UsageRow]:
        """A row for each rank. They share a process, so they all get the same numbers."""
        try:
            cpu_seconds, memory = self._cpu_seconds_and_memory(ranks[0].child)
        except psutil.Error:  # the child has ended
            return []
        host_load = self._host_load()
        gpu_load, gpu_memory = self._gpu_load_and_memory()
        return [
            UsageRow(
                role=context.role,
                rank=context.rank,
                time=now,
                cpu_seconds=cpu_seconds,
                host_load=host_load,
                memory=memory,
                gpu_load=gpu_load,
                gpu_memory=gpu_memory,
            )
            for context in ranks
        ]

    def _cpu_seconds_and_memory(self, child: int | None) -> tuple[float, int]:
        if child is None:
            return time.process_time(), self._process.memory_info().rss
        process = psutil.Process(child)
        times = process.cpu_times()
        return times.user + times.system, process.memory_info().rss

    def _host_load(self) -> float:
        """The share of its cores' time that was not idle, since the last call."""
        before = self._last_cpu_seconds
        after = self._last_cpu_seconds = _host_cpu_seconds()
        if after.total <= before.total:
            return math.nan
        return 1 - (after.idle - before.idle) / (after.total - before.total)

    def _gpu_load_and_memory(self) -> tuple[float, int]:
        if self._bus_id:
            with suppress(ImportError):
                import pynvml

                with suppress(pynvml.NVMLError):
                    pynvml.nvmlInit()
                    gpu = pynvml.nvmlDeviceGetHandleByPciBusId(self._bus_id)
                    load = pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100
                    return load, pynvml.nvmlDeviceGetMemoryInfo(gpu).used
            self._bus_id = None  # it will do no better next time
        return math.nan, -1


def _host_cpu_seconds() -> _CpuSeconds:
    times = psutil.cpu_times()._asdict()
    return _CpuSeconds(
        idle=sum(times.get(name, 0) for name in _IDLE),
        total=sum(seconds for name, seconds in times.items() if name not in _COUNTED_TWICE),
    )
