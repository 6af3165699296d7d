"""Is this cluster fit to run on? Versions, devices, and the way between every pair."""

import itertools
from collections.abc import Iterator
from typing import Any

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


def examine(cluster: Any) -> Iterator[tuple[bool, str]]:
    """Lines of a report, each with whether all is well."""
    if cluster is None:
        embedded().grow_to(2)
        (cluster := embedded().client).wait_for_workers(2, timeout=60)
    with connected(cluster) as client:
        version = __version__

        def describe() -> dict[str, str]:  # nested, so that it also runs where labkit is missing
            import os
            import platform
            from importlib import metadata

            found = {"python": platform.python_version(), "cores": str(os.cpu_count())}
            for each in metadata.distributions():
                if (each.name or "").startswith(("numpy", "distributed", "cupy", "nvidia-nccl", "mpi4py")):
                    found[each.name] = each.version
            try:
                found["labkit"] = __import__("labkit").__version__
            except ImportError:
                found["labkit"] = "missing"
            if found["labkit"] == version:
                from labkit.runtime.dask.gpus import describe_devices

                found |= describe_devices()
            return found

        yield True, f"here: {_listed(describe())}"
        workers = dict(sorted(client.run(describe, on_error="return", callback_timeout=120).items()))
        yield bool(workers), f"{len(workers)} Dask workers at {client.scheduler.address}"  # type: ignore[union-attr]
        fit = []
        for name, found in workers.items():
            if good := isinstance(found, dict) and found["labkit"] == __version__:
                fit.append(name)
            good = good and "but" not in found
            yield good, f"{name}: {_listed(found) if isinstance(found, dict) else repr(found)}"
        if len(fit) > _EVERY_PROCESS:
            fit = list({name.rpartition(":")[0]: name for name in fit}.values())
        for pair in itertools.combinations(fit, 2):
            yield _try_pair(client, pair)


def _listed(found: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in found.items())


def _try_pair(client: Any, pair: tuple[str, str]) -> tuple[bool, str]:
    deployment = Deployment(workers=2, timeout=_PATIENCE, queue_timeout=_PATIENCE, device="cpu")
    try:
        results = run_function(_measure, deployment, client, only_on=pair)
    except RunError as error:
        return False, f"{pair[0]} and {pair[1]}: {error.summary}"
    (latency, there), (_, back) = results
    speeds = f"{there * 8 / 1e9:.3g} and {back * 8 / 1e9:.3g} Gbit/s, {latency * 1e6:.0f} us"
    return True, f"{pair[0]} and {pair[1]}: {speeds}, over {results.run._record.info.transport}"


def _measure(comm: Comm) -> tuple[float, float]:
    """A message's latency, and the bytes a second that this rank can send."""
    x, speed = comm.empty(_BYTES, "uint8"), 0.0
    start = comm.time()
    for _ in range(20):
        comm.barrier()
    latency = (comm.time() - start) / 20
    for root in (0, 0, 1, 1):  # the first of each warms up
        start = comm.time()
        comm.broadcast(x, root)
        comm.barrier()
        speed = x.nbytes / (comm.time() - start) if root == comm.rank else speed
    return latency, speed
