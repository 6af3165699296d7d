"""Samples of what a Dask worker's process, host and GPU are doing, for the `usage` table."""

import math
import time
from contextlib import suppress

import psutil

_IDLE = ("idle", "iowait")
_COUNTED_TWICE = ("guest", "guest_nice")  # Linux includes them in the user's time


class Meter:
    def __init__(self, bus_id: str | None):
        self._process = psutil.Process()
        self._bus_id = bus_id  # of its GPU
        self._host = _host_times()

    def sample(self) -> tuple[float, float, int, float, int]:
        """CPU seconds so far, the host's load since the last call, memory, and the GPU's load and memory."""
        (idle, total), self._host = self._host, _host_times()
        load = 1 - (self._host[0] - idle) / (self._host[1] - total) if self._host[1] > total else math.nan
        return time.process_time(), load, self._process.memory_info().rss, *self._gpu()

    def _gpu(self) -> tuple[float, int]:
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


def _host_times() -> tuple[float, float]:
    times = psutil.cpu_times()._asdict()
    idle = sum(times.get(name, 0) for name in _IDLE)
    return idle, sum(seconds for name, seconds in times.items() if name not in _COUNTED_TWICE)
