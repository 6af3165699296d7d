"""First come, first served, among all who launch on one scheduler.

The queue lives on the scheduler. A ticket lasts only while it is renewed, so a caller that is killed
holds nobody up for long.
"""

import secrets
from collections.abc import Callable
from concurrent import futures
from typing import Any

from labkit.runtime.dask.calls import Calls


def _clerk() -> Callable[..., int]:
    """A nested function travels by value, so the scheduler needs no labkit."""

    def labkit_queue(ticket: str, needed: int | None, dask_scheduler: Any) -> int:
        import logging
        import time

        if not hasattr(dask_scheduler, "labkit_queue"):
            dask_scheduler.labkit_queue = {}
            logging.getLogger("distributed.worker").addFilter(
                lambda entry: "'labkit_" not in entry.getMessage()
            )
        queue, now = dask_scheduler.labkit_queue, time.monotonic()
        queue[ticket] = needed, now  # a dict keeps the order in which its keys first came
        for each, (wants, renewed) in list(queue.items()):
            if wants is None or now - renewed > 10:
                del queue[each]
        # A run that wants more than the whole cluster has must not block those behind it.
        possible = [
            each
            for each, (wants, _) in queue.items()
            if each == ticket or wants <= len(dask_scheduler.workers)
        ]
        return possible.index(ticket) if ticket in queue else 0

    return labkit_queue


class Ticket:
    def __init__(self, calls: Calls, needed: int):
        self._calls = calls
        self._needed = needed
        self._name = secrets.token_hex(8)

    def renew(self) -> futures.Future[Any]:
        """Its result is the number of runs ahead."""
        return self._calls.on_scheduler(_clerk(), self._name, self._needed)

    def give_up(self) -> None:
        futures.wait([self._calls.on_scheduler(_clerk(), self._name, None)], 1)
