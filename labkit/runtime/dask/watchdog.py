"""Tells from the ranks' reports that a run has failed or will never end, and which rank is at fault."""

import time
from collections import defaultdict

from labkit.comm.addresses import name_of
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.runtime.dask.protocol import RankState, Report
from labkit.runtime.deadlock import Stall, deadlock
from labkit.runtime.failure import Failure, blame

_TIME_TO_FIND_CAUSE = 3.0  # seconds for which a secondary failure is held back


class Watchdog:
    def __init__(self, deployment: Deployment):
        self._workers = deployment.workers
        self._timeout = deployment.timeout
        self._states: dict[int, RankState] = {}  # the latest, by address
        self._last_activity = time.monotonic()
        self._secondary: Failure | None = None  # the first
        self._secondary_since = 0.0

    def finished(self) -> set[int]:
        return {address for address, state in self._states.items() if state.finished}

    def note_activity(self) -> None:
        self._last_activity = time.monotonic()

    def read(self, report: Report) -> None:
        """Raise `RunError` if the report gives the cause of a failure."""
        self._states |= report.ranks
        if report.active:
            self.note_activity()
        if report.failure and not report.failure.secondary:
            raise report.failure.error(self._workers)
        if report.failure and not self._secondary:
            self._secondary = report.failure
            self._secondary_since = time.monotonic()

    def check(self, report_interval: float) -> None:
        """Raise `RunError` if the reports so far show that the run cannot go on."""
        now = time.monotonic()
        if self._secondary and now - self._secondary_since > _TIME_TO_FIND_CAUSE:
            raise self._cut_off() or self._secondary.error(self._workers)
        stalls = [stall for state in self._states.values() for stall in state.stalls]
        if any(self._waits_in_vain(stall) for stall in stalls):
            raise deadlock(stalls, self.finished(), self._workers)
        timed_out = now - self._last_activity > self._timeout + report_interval
        if timed_out and self._a_worker_waits():
            raise (
                self._holding_others_up()
                or self._cut_off()
                or deadlock(stalls, self.finished(), self._workers)
            )

    def _waits_in_vain(self, stall: Stall) -> bool:
        """A rank that has returned, and whose every frame has arrived, will send no more."""
        if stall.peer is None or stall.peer not in self._states:
            return False
        peer = self._states[stall.peer]
        if not peer.finished or peer.may_still_send:
            return False
        received = self._states[stall.address].frames_received.get(stall.peer, 0)
        return received == peer.frames_sent.get(stall.address, 0)

    def _a_worker_waits(self) -> bool:
        return any(state.waiting for address, state in self._states.items() if address < self._workers)

    def _holding_others_up(self) -> RunError | None:
        for address, state in sorted(self._states.items()):
            if not (state.waiting or state.finished):
                what = f"has made no progress for timeout={self._timeout:g} s while others wait for it"
                return blame(address, self._workers, what)
        return None

    def _cut_off(self) -> RunError | None:
        """Frames that were sent and never arrived point to the rank at which the most broken links meet."""
        broken = defaultdict(set)  # by address, the other ends of its broken links
        for source, state in self._states.items():
            for to, sent in state.frames_sent.items():
                if sent > self._states[to].frames_received.get(source, 0):
                    broken[source].add(to)
                    broken[to].add(source)
        if not broken:
            return None
        # Of a lone link's two ends, blame the worker: a server that was cut off would have lost more.
        address = max(broken, key=lambda each: (len(broken[each]), each < self._workers, each))
        peers = ", ".join(name_of(peer, self._workers) for peer in sorted(broken[address]))
        return blame(address, self._workers, f"is cut off: messages between it and {peers} do not arrive")
