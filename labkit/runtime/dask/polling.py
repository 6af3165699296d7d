"""Long polling of one Dask worker: each request takes the user's changes down, and brings a report up."""

import time

from labkit.runtime.dask import handlers
from labkit.runtime.dask.rpc import Call, Rpc
from labkit.runtime.execution import Change


class Poller:
    def __init__(self, rpc: Rpc, name: str, run_id: str):
        self.request: Call | None = None  # the one that is open
        self.last_heard = time.monotonic()
        self.reported_until = 0.0  # on the run's clock
        self._rpc = rpc
        self._name = name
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
        return self.request

    def take_answer(self) -> Call | None:
        """The request, if it has ended one way or another."""
        request = self.request
        if request is None or not request.done():
            return None
        self.request = None
        self.last_heard = time.monotonic()
        return request
