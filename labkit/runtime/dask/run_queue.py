"""First come, first served, among all who launch on one scheduler.

The queue lives on the scheduler. A ticket lasts only while it is renewed, so a caller that is killed
holds nobody up for long.
"""

from collections.abc import Callable
from concurrent import futures
from typing import Any

from labkit.runtime.dask.rpc import Call, Rpc

_TICKET_LIFE = 10  # seconds


def _make_update_queue() -> Callable[..., int]:
    """A nested function travels by value, so the scheduler needs no labkit."""

    def labkit_queue(ticket: str, needed: int | None, goes_first: bool, dask_scheduler: Any) -> int:
        """Renew a ticket, or with no `needed` give it up. Return the number of runs ahead of it."""
        import logging
        import time

        if not hasattr(dask_scheduler, "labkit_queue"):
            dask_scheduler.labkit_queue = {}
            logging.getLogger("distributed.worker").addFilter(
                lambda entry: "'labkit_" not in entry.getMessage()
            )
        if goes_first and ticket not in dask_scheduler.labkit_queue:
            dask_scheduler.labkit_queue = {ticket: None} | dask_scheduler.labkit_queue
        queue = dask_scheduler.labkit_queue
        now = time.monotonic()
        queue[ticket] = needed, now  # a dict keeps the order in which its keys first came
        for each, (wants, renewed) in list(queue.items()):
            if wants is None or now - renewed > _TICKET_LIFE:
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
    """A run that has had its turn, and must regroup, `goes_first`."""

    def __init__(self, rpc: Rpc, name: str, needed: int, goes_first: bool):
        self._rpc = rpc
        self._needed = needed
        self._name = name
        self._goes_first = goes_first

    def renew(self) -> Call:
        """Its result is the number of runs ahead."""
        return self._rpc.on_scheduler(_make_update_queue(), self._name, self._needed, self._goes_first)

    def give_up(self) -> None:
        futures.wait([self._rpc.on_scheduler(_make_update_queue(), self._name, None, False)], 1)
