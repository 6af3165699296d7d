"""What a run's earlier attempts on a Dask cluster have found out."""

import secrets
import time
from dataclasses import dataclass, field


@dataclass
class History:
    origin: float | None = None  # of the run's clock, on this process's
    on_gpus: bool | None = None  # a run never moves between GPUs and CPUs
    lost: set[str] = field(default_factory=set)  # Dask workers that died or fell silent
    ticket: str = field(default_factory=lambda: secrets.token_hex(8))  # its name in the queue

    @property
    def has_started(self) -> bool:
        return self.on_gpus is not None

    def time(self) -> float | None:
        """On the run's clock, if that has started."""
        return None if self.origin is None else time.monotonic() - self.origin

    def note_time(self, reported: float) -> None:
        """A report is always a little late. The one that was least so gives the earliest origin."""
        origin = time.monotonic() - reported
        self.origin = origin if self.origin is None else min(self.origin, origin)
