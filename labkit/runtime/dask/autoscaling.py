"""Telling an adaptive cluster how many Dask workers its runs need.

Such a cluster grows to the number that the scheduler's `adaptive_target` gives, which counts tasks. A run has
no tasks until all its ranks have a place, so it would wait for ever. Here its need is added to that target.
"""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from labkit.runtime.dask.rpc import Rpc

_RENEWAL = 3  # seconds
_DEMAND_LIFE = 15  # seconds


def _make_set_demand() -> Callable[..., None]:
    """A nested function travels by value, so the scheduler needs no labkit."""

    def labkit_demand(run: str, needed: int, dask_scheduler: Any) -> None:
        import time

        if not hasattr(dask_scheduler, "labkit_demands"):
            demands = dask_scheduler.labkit_demands = {}
            usual = dask_scheduler.adaptive_target

            def adaptive_target(target_duration: Any = None) -> int:
                # A demand lasts only while it is renewed, so a caller that is killed leaves no bill.
                now = time.monotonic()
                live = [count for count, renewed in demands.values() if now - renewed < _DEMAND_LIFE]
                return max(usual(target_duration), sum(live))

            dask_scheduler.adaptive_target = dask_scheduler.handlers["adaptive_target"] = adaptive_target
        dask_scheduler.labkit_demands[run] = needed, time.monotonic()
        if not needed:
            del dask_scheduler.labkit_demands[run]

    return labkit_demand


@contextmanager
def demanding(rpc: Rpc, needed: int) -> Iterator[None]:
    """Ask for so many Dask workers meanwhile. A cluster that does not adapt takes no notice."""
    run = secrets.token_hex(8)

    async def renew() -> None:
        while True:
            rpc.on_scheduler(_make_set_demand(), run, needed)
            await asyncio.sleep(_RENEWAL)

    renewing = rpc.start(renew())
    try:
        yield
    finally:
        renewing.cancel()
        futures.wait([rpc.on_scheduler(_make_set_demand(), run, 0)], 1)
