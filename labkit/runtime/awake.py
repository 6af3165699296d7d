"""A clock for deadlines, which stands still while this process does.

When a laptop's lid is closed, every process stops. On waking, none may take the others for dead.
"""

import time

_LONGEST_GAP = 2.0  # seconds; a longer one between two readings was a pause


class AwakeClock:
    """Read it at least once a second."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_read = time.monotonic()

    def now(self) -> float:
        moment = time.monotonic()
        self._seconds += min(moment - self._last_read, _LONGEST_GAP)
        self._last_read = moment
        return self._seconds
