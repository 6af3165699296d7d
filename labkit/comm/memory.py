"""A worker's count of the bytes that it holds, by kind. It is the same for real arrays and for phantoms."""

from labkit.comm.clock import Clock
from labkit.record.events import Recorder
from labkit.record.tables import MemoryRow

KINDS = ("weights", "gradients", "optimizer", "activations", "buffers")


class MemoryCount:
    """Only the main lane may use it. Of the many changes within a pass, only the peak is recorded."""

    def __init__(self, rank: int, clock: Clock, recorder: Recorder):
        self._rank = rank
        self._clock = clock
        self._recorder = recorder
        self._held = dict.fromkeys(KINDS, 0)
        self._recorded = dict.fromkeys(KINDS, -1)
        self._total = 0
        self._peak: tuple[int, float, dict[str, int]] | None = None  # since the last `record`, with its time

    def change(self, kind: str, nbytes: int) -> None:
        """So many bytes have been allocated, or if it is negative, freed."""
        if nbytes < 0 and (self._peak is None or self._total > self._peak[0]):
            self._peak = self._total, self._clock.time(), self._held.copy()
        self._held[kind] += nbytes
        self._total += nbytes

    def record(self) -> None:
        if self._peak and self._peak[0] > self._total:
            self._add_rows(*self._peak[1:])
        self._peak = None
        self._add_rows(self._clock.time(), self._held)

    def _add_rows(self, time: float, held: dict[str, int]) -> None:
        """What has shrunk comes first, so that the rows never add up to more than was held."""
        if held != self._recorded:
            for kind in sorted(KINDS, key=lambda kind: held[kind] > self._recorded[kind]):
                if held[kind] != self._recorded[kind]:
                    self._recorder.add(MemoryRow(self._rank, time, kind, held[kind]))
            self._recorded = held.copy()
