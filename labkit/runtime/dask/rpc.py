"""Remote calls to a Dask cluster that return at once, so that one silent process cannot block the caller."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from distributed import Client

from labkit.errors import RunError
from labkit.runtime.execution import TICK, Ticks

Call = futures.Future[Any]
_CONNECT_TIME = 10  # seconds


@contextmanager
def connected(cluster: Any) -> Iterator[Client]:
    """The user's own client, or one that lasts as long as it is needed."""
    if isinstance(cluster, Client):
        yield cluster
        return
    try:
        client = Client(cluster, set_as_default=False, timeout=_CONNECT_TIME)
    except (OSError, ValueError) as error:
        raise RunError(f"No Dask scheduler answers at {cluster} ({error}).") from None
    try:
        yield client
    finally:
        client.close()


class Rpc:
    def __init__(self, client: Client):
        self.client = client
        self._loop = client.loop.asyncio_loop  # type: ignore[union-attr]

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Call:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def on_worker(self, name: str, function: Callable[..., Any], *args: Any) -> Call:
        async def call() -> Any:
            answers = await self.client.run(function, *args, workers=[name], asynchronous=True)
            return answers[name]

        return self.start(call())

    def on_scheduler(self, function: Callable[..., Any], *args: Any) -> Call:
        async def call() -> Any:
            return await self.client.run_on_scheduler(function, *args, asynchronous=True)

        return self.start(call())

    def list_workers(self) -> Call:
        """Its result is the set of the Dask workers' names, which are their addresses in Dask."""

        async def call() -> Any:
            return set(await self.client.nthreads(asynchronous=True))

        return self.start(call())


def wait_for(calls: Iterable[Call], seconds: float) -> Ticks[None]:
    """Wait until the calls are answered. Those that are not after `seconds` are cancelled."""
    calls = list(calls)
    try:
        for _ in range(max(1, round(seconds / TICK))):
            if not futures.wait(calls, TICK).not_done:
                return
            yield
    finally:
        for call in calls:
            call.cancel()


def schedulers_answer(call: Call, timeout: float) -> Ticks[Any]:
    yield from wait_for([call], timeout)
    if not succeeded(call):
        raise RunError("The Dask scheduler does not answer.")
    return call.result()


def succeeded(call: Call) -> bool:
    return call.done() and not call.cancelled() and call.exception() is None
