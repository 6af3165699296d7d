"""Moments in a script's work. On a GPU the host runs ahead, so there a moment is an event in the stream."""

from collections.abc import Callable
from typing import Any

import torch

Mark = Any  # seconds on the run's clock, or a CUDA event


class Marks:
    """They are the host's times, until `follow` is given a GPU."""

    def __init__(self, host_time: Callable[[], float]):
        self.gpu: torch.device | None = None
        self._host_time = host_time
        self._anchor: tuple[Any, float] = (None, 0.0)  # an event that has happened, and its time

    def follow(self, device: torch.device) -> None:
        if self.gpu is None and device.type == "cuda":
            self.gpu = device
            self.synchronize()
            event = self.now()
            event.synchronize()
            self._anchor = event, self._host_time()

    def now(self) -> Mark:
        if self.gpu is None or self.is_capturing():
            return self._host_time()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.gpu))
        return event

    def is_capturing(self) -> bool:
        """While a CUDA graph is being captured nothing runs, and nothing may be asked of the GPU."""
        return self.gpu is not None and torch.cuda.is_current_stream_capturing()

    def has_passed(self, mark: Mark) -> bool:
        return isinstance(mark, float) or (not self.is_capturing() and mark.query())

    def time_of(self, mark: Mark) -> float:
        """Of one that has passed."""
        if isinstance(mark, float):
            return mark
        event, seconds = self._anchor
        return seconds + event.elapsed_time(mark) / 1e3

    def count_from(self, mark: Mark) -> None:
        """CUDA gives a length in 32 bits, which are precise only if it is short."""
        if not isinstance(mark, float):
            self._anchor = mark, self.time_of(mark)

    def synchronize(self) -> None:
        if self.gpu is not None and not self.is_capturing():
            torch.cuda.synchronize(self.gpu)
