"""What the user does to a running script: slows a phase of it, or stops it."""

import math
import threading
from collections import deque
from typing import NoReturn

from labkit.comm.timeline import Slowdown, slowdowns_of
from labkit.config.straggler import Straggler
from labkit.pytorch.script.link import Link
from labkit.runtime.execution import Change
from labkit.runtime.script.protocol import CanStop, Changed

_TIME_TO_AGREE = 0.5  # seconds that the ranks usually need, to agree on their last step
_TIME_TO_END_A_STEP = 5.0  # seconds, after which a script that is between steps is stopped there


class Steering:
    """Changes come on another thread, and take effect between steps.

    Before a stop, each rank names a step that it will not pass, and the caller picks the latest of those. A
    rank that has come to its own waits for the answer. So all take the same steps, and none is left waiting.
    The stop then comes to the script as Ctrl-C would, so that it can save its work.
    """

    def __init__(self, link: Link):
        self.slowdowns: dict[str, Slowdown] = slowdowns_of(link.start.attempt.stragglers, link.start.rank)
        self.has_stopped = False
        self._link = link
        self._asked_at = math.inf  # to stop
        self._changes: deque[Change] = deque()
        self._last_step = math.inf
        self._agreed = threading.Event()
        self._lock = threading.Lock()  # so that no step is passed while the last one is being chosen
        self._step = link.start.attempt.first_step - 1  # the latest to have ended
        self._ended_at = -math.inf
        self._step_seconds = math.inf

    def receive(self, change: Change) -> None:
        if change.get("stop"):
            self._asked_at = self._link.time()
            with self._lock:
                self._last_step = self._step + 1 + int(_TIME_TO_AGREE / self._step_seconds)
            self._link.post(CanStop(self._link.start.rank, int(self._last_step)))
            self._link.flush()
        elif "last_step" in change:
            self._last_step = change["last_step"]
            self._agreed.set()
        else:
            self._changes.append(change)

    def after_step(self, step: int) -> None:
        """Stop the script if that was the last."""
        now = self._link.time()
        with self._lock:
            if step > self._step:
                self._step_seconds = max(now - self._ended_at, 1e-6)
                self._step, self._ended_at = step, now
        while self._changes:
            change = self._changes.popleft()
            stragglers = [Straggler(**each) for each in change["settings"]["stragglers"]]
            self.slowdowns = slowdowns_of(stragglers, self._link.start.rank)
            self._link.post(Changed(change | {"step": step + 1, "time": now}))
        if step >= self._last_step:
            self._agreed.wait()
            if step >= self._last_step:
                self._stop()

    def stop_if_overdue(self) -> None:
        if (
            self._link.time() > max(self._asked_at, self._ended_at) + _TIME_TO_END_A_STEP
            and not self.has_stopped
        ):
            self._stop()

    def _stop(self) -> NoReturn:
        self.has_stopped = True
        raise KeyboardInterrupt
