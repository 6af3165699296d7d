"""Tells from the ranks' reports that a run has failed or will never end, and which rank is at fault."""

from collections import defaultdict

from labkit.comm.addresses import name_of
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.runtime.awake import AwakeClock
from labkit.runtime.dask.protocol import RankState, Report
from labkit.runtime.deadlock import Stall, deadlock
from labkit.runtime.failure import Failure, blame

_LONGEST_WORK = 3600.0  # seconds for which ranks may compute unseen, if none waits and no timeout is given
_TIME_TO_FIND_CAUSE = 3.0  # seconds for which a secondary failure is held back


class Watchdog:
    def __init__(self, deployment: Deployment, clock: AwakeClock, may_restart: bool):
        self._workers = deployment.workers
        self._clock = clock
        self._may_restart = may_restart
        self._timeout = deployment.timeout
        self._longest_work = deployment.timeout_or(_LONGEST_WORK)
        self._active_at: dict[int, tuple[float, float]] = {}  # by address: on our clock, and on the run's
        self._states: dict[int, RankState] = {}  # the latest, by address
        self._last_activity = self._clock.now()
        self._secondary: Failure | None = None  # the first
        self._secondary_since = 0.0

    def finished(self) -> set[int]:
        return {address for address, state in self._states.items() if state.finished}

    def note_activity(self) -> None:
        self._last_activity = self._clock.now()

    def read(self, report: Report) -> None:
        """Raise `RunError` if the report gives the cause of a failure."""
        self._states |= report.ranks
        if report.active:
            self.note_activity()
        for address, state in report.ranks.items():
            if report.active or state.waiting or address not in self._active_at:
                self._active_at[address] = self._clock.now(), report.time
        if any(fault["kind"] == "freeze" for fault in report.batch.faults):
            self._longest_work = self._timeout  # nobody who asks for a freeze wants to wait an hour
        if report.failure and not report.failure.secondary:
            raise report.failure.error(self._workers)
        if report.failure and not self._secondary:
            self._secondary = report.failure
            self._secondary_since = self._clock.now()

    def check(self, report_interval: float) -> None:
        """Raise `RunError` if the reports so far show that the run cannot go on."""
        now = self._clock.now()
        if self._secondary and now - self._secondary_since > _TIME_TO_FIND_CAUSE:
            raise self._cut_off() or self._secondary.error(self._workers)
        stalls = [stall for state in self._states.values() for stall in state.stalls]
        if any(self._waits_in_vain(stall) for stall in stalls):
            raise deadlock(stalls, self.finished(), self._workers)
        quiet = now - self._last_activity - report_interval
        if quiet > self._timeout and self._a_worker_waits():
            raise (
                self._holding_others_up()
                or self._cut_off()
                or deadlock(stalls, self.finished(), self._workers)
            )
        # An async run would go on without a worker that hangs. One that may restart can replace it.
        if quiet > self._longest_work or self._may_restart:
            self._check_each_works(now - report_interval)

    def _check_each_works(self, now: float) -> None:
        for address, state in sorted(self._states.items()):
            since, _ = self._active_at[address]
            if not (state.waiting or state.finished) and now - since > self._longest_work:
                raise self._stuck(address, f"has made no progress for timeout={self._longest_work:g} s")

    def _stuck(self, address: int, what: str) -> RunError:
        error = blame(address, self._workers, what, lost=True)
        _, error.last_seen = self._active_at[address]
        return error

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
                return self._stuck(address, what)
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
        return blame(
            address, self._workers, f"is cut off: messages between it and {peers} do not arrive", lost=True
        )
