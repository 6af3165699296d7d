"""Long polling of one Dask worker: each request takes the user's changes down, and brings a report up."""

from labkit.runtime.awake import AwakeClock
from labkit.runtime.dask import handlers
from labkit.runtime.dask.rpc import Call, Rpc, succeeded
from labkit.runtime.execution import Change


class Poller:
    def __init__(self, rpc: Rpc, name: str, run_id: str, clock: AwakeClock):
        self.request: Call | None = None  # the one that is open
        self.last_heard = clock.now()
        self.reported_until = 0.0  # on the run's clock
        self._rpc = rpc
        self._name = name
        self._clock = clock
        self._renewal: Call | None = None
        self._run_id = run_id
        self._changes_sent = 0
        self._changes_seen = 0  # sent, or waiting for an answer that has been hurried already

    def keep_open(self, changes: list[Change], interval: float) -> Call:
        """Return the open request. `changes` are all of the run's so far, and the list may grow meanwhile."""
        count = len(changes)
        if self.request is None:
            unsent = changes[self._changes_sent : count]
            self.request = self._rpc.on_worker(
                self._name, handlers.labkit_report, self._run_id, unsent, interval
            )
            self._changes_sent = count
        elif count > self._changes_seen:
            self._rpc.on_worker(self._name, handlers.labkit_report_now, self._run_id)
        self._changes_seen = count
        self._renew_if_overdue(interval)
        return self.request

    def take_answer(self) -> Call | None:
        """The request, if it has ended one way or another."""
        request = self.request
        if request is None or not request.done():
            return None
        self.request = None
        self.last_heard = self._clock.now()
        return request

    def _renew_if_overdue(self, interval: float) -> None:
        """A report with a large checkpoint is long on its way. Both ends must know that the other lives."""
        if self._renewal and succeeded(self._renewal):
            self._renewal = None
            self.last_heard = self._clock.now()
        elif self._renewal is None and self._clock.now() - self.last_heard > 2 * interval:
            self._renewal = self._rpc.on_worker(self._name, handlers.labkit_renew_lease, self._run_id)
