"""Is this cluster fit to run on? Versions, devices, and the way between every pair."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from labkit import __version__
from labkit.comm.comm import Comm
from labkit.config.deployment import Deployment
from labkit.errors import RunError
from labkit.runs.spmd import run_function
from labkit.runtime.dask.embedded import embedded
from labkit.runtime.dask.rpc import connected

_EVERY_PROCESS = 8  # beyond this many Dask workers, one stands for each host
_PATIENCE = 5  # seconds
_BYTES = 1 << 23
_BARRIERS = 20


class Line(NamedTuple):
    good: bool
    text: str


class _Link(NamedTuple):
    latency: float  # seconds
    rate: float  # the bytes a second that this rank can send


def examine(cluster: Any) -> Iterator[Line]:
    """The lines of a report, as they are found."""
    if cluster is None:
        embedded().grow_to(2)
        cluster = embedded().client
        cluster.wait_for_workers(2, timeout=60)
    with connected(cluster) as client:
        describe = _make_describe(__version__)
        yield Line(True, f"here: {_listed(describe())}")
        answers = client.run(describe, on_error="return", callback_timeout=120)
        scheduler = client.scheduler.address  # type: ignore[union-attr]
        yield Line(bool(answers), f"{len(answers)} Dask workers at {scheduler}")
        usable = []
        for name, found in sorted(answers.items()):
            if not isinstance(found, dict):  # an exception
                yield Line(False, f"{name}: {found!r}")
                continue
            same_version = found["labkit"] == __version__
            if same_version:
                usable.append(name)
            yield Line(same_version and "but" not in found, f"{name}: {_listed(found)}")
        if len(usable) > _EVERY_PROCESS:
            usable = _one_on_each_host(usable)
        for pair in itertools.combinations(usable, 2):
            yield _try_pair(client, pair)


def _make_describe(version: str) -> Callable[[], dict[str, str]]:
    """A nested function travels by value, so it also runs where labkit is missing."""

    def describe() -> dict[str, str]:
        import os
        import platform
        from importlib import import_module, metadata

        found = {"python": platform.python_version(), "cores": str(os.cpu_count())}
        for package in metadata.distributions():
            if (package.name or "").startswith(("numpy", "distributed", "cupy", "nvidia-nccl", "mpi4py")):
                found[package.name] = package.version
        try:
            found["labkit"] = import_module("labkit").__version__
        except ImportError:
            found["labkit"] = "missing"
        if found["labkit"] == version:
            from labkit.runtime.dask.gpus import describe_devices

            found |= describe_devices()
        return found

    return describe


def _one_on_each_host(names: list[str]) -> list[str]:
    by_host = {}
    for name in names:
        host, _, _port = name.rpartition(":")
        by_host[host] = name
    return list(by_host.values())


def _listed(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in found.items())


def _try_pair(client: Any, pair: tuple[str, str]) -> Line:
    names = " and ".join(pair)
    deployment = Deployment(workers=2, timeout=_PATIENCE, queue_timeout=_PATIENCE, device="cpu")
    try:
        results = run_function(_measure, deployment, client, only_on=pair)
    except RunError as error:
        return Line(False, f"{names}: {error.summary}")
    there, back = results
    rates = f"{there.rate * 8 / 1e9:.3g} and {back.rate * 8 / 1e9:.3g} Gbit/s"
    return Line(
        True, f"{names}: {rates}, {there.latency * 1e6:.0f} us, over {results.run._record.info.transport}"
    )


def _measure(comm: Comm) -> _Link:
    x = comm.empty(_BYTES, "uint8")
    start = comm.time()
    for _ in range(_BARRIERS):
        comm.barrier()
    latency = (comm.time() - start) / _BARRIERS
    rates = {}
    for root in (0, 0, 1, 1):  # the first of each warms up
        start = comm.time()
        comm.broadcast(x, root)
        comm.barrier()
        rates[root] = x.nbytes / (comm.time() - start)
    return _Link(latency, rates[comm.rank])
