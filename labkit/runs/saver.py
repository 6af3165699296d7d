"""Keeps a live run's folder up to date, on a thread of its own, so that a slow disk holds nothing up."""

import math
import threading
import time
import warnings
from typing import Any

from labkit.record.journal import Journal
from labkit.record.record import Record

_SAVE_EVERY = 5.0  # seconds
_CHECKPOINT_GAP = 0.2  # seconds; of checkpoints that come faster, only the latest is written


class Saver:
    def __init__(self, record: Record, journal: Journal):
        self._record = record
        self._journal = journal
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._save_regularly, name="labkit-saver", daemon=True)
        self._thread.start()

    def close(self, **final: Any) -> None:
        """Save for the last time. `final` is as for `Journal.flush`."""
        self._closing.set()
        self._thread.join()
        self._save(**final)

    def _save_regularly(self) -> None:
        last_saved = -math.inf
        while True:
            if self._record.unsaved or time.monotonic() - last_saved > _SAVE_EVERY:
                self._save()
                last_saved = time.monotonic()
            if self._closing.wait(_CHECKPOINT_GAP):
                return

    def _save(self, **final: Any) -> None:
        try:
            self._journal.flush(**final)
        except Exception as error:  # whatever it is, the run must still be seen to end
            reason = error.strerror if isinstance(error, OSError) else repr(error)
            warnings.warn(
                f"The run cannot be saved in {self._journal.folder} ({reason}). "
                "It is still in memory: run.save(path) writes it elsewhere.",
                stacklevel=1,
            )
