"""Measuring a real cluster, to make a virtual one that predicts it."""

import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.comm.channel import NOTHING
from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.errors import ConfigError
from labkit.experiment.driver import count_dask_workers
from labkit.experiment.spmd import spmd
from labkit.optimizer import SGD

_SIZES = [0, *(4**power for power in range(5, 14))]  # bytes: nothing, then 1 KiB to 64 MiB
_LONG_ENOUGH = 0.25  # seconds; larger messages than one that takes this long tell nothing new
_BURST = 100  # empty messages


def calibrate(cluster: Any = None, *, transport: str = "auto") -> VirtualCluster:
    """Time messages of many sizes between two hosts, and a rank's arithmetic. It takes a few seconds.

    All hosts are taken to be like those two. On one host, each process counts as a host of its own.
    """
    if isinstance(cluster, VirtualCluster):
        raise ConfigError("calibrate measures a real cluster, and this one is virtual already.")
    workers = 2 if cluster is None else count_dask_workers(cluster)
    if workers < 2:
        raise ConfigError(f"calibrate needs at least 2 Dask workers, and the cluster has {workers}.")
    results = spmd(_measure, workers=workers, cluster=cluster, transport=transport, name="calibrate")
    found, per_host = results[0], Counter(results.run._record.facts.hosts["worker"])
    curve, message_cost = found["curve"], min(found["message_cost"], found["curve"][0][1])
    layout: dict[str, Any] = {"hosts": None if cluster is None else workers}
    if len(per_host) > 1:
        layout = {"hosts": len(per_host), "gpus_per_host": max(per_host.values())}
    return VirtualCluster(
        gpu="cpu",
        bandwidth=f"{_slope(curve) * 8 / 1e9:.4g} Gbit/s",
        link_efficiency=1,
        latency=f"{(curve[0][1] - message_cost) * 1e6:.4g} us",
        message_cost=f"{message_cost * 1e6:.4g} us",
        curve=tuple((size, float(f"{seconds:.4g}")) for size, seconds in curve),
        bus_bandwidth=f"{_slope(found.get('bus', curve)) / 1e9:.4g} GB/s",
        server_bandwidth=f"{found['memory'] / 1e9:.4g} GB/s",
        memory_bandwidth=f"{found['memory'] / 1e9:.4g} GB/s",
        tflops=float(f"{found['flops'] / 1e12:.4g}"),
        launch_time=f"{found['launch'] * 1e6:.4g} us",
        **layout,
    )


def _slope(curve: list[tuple[int, float]]) -> float:
    """Bytes a second between the two largest sizes, where fixed costs cancel."""
    (small, quick), (large, slow) = curve[-2:]
    return (large - small) / (slow - quick) if slow > 1.5 * quick else large / slow


def _measure(comm: Comm) -> dict[str, Any]:
    """Rank 0 measures, with a partner on another host and one on its own. The others stay quiet."""
    others = range(1, comm.size)
    near = next((rank for rank in others if comm.hosts[rank] == comm.hosts[0]), None)
    far = next((rank for rank in others if comm.hosts[rank] != comm.hosts[0]), near)
    found: dict[str, Any] = {}
    if comm.rank in (0, far):
        pair = comm.group([0, far or 1], "far")
        found |= {"curve": _curve(pair), "message_cost": _message_cost(pair)}
    if near != far and near is not None and comm.rank in (0, near):
        found["bus"] = _curve(comm.group([0, near], "near"))
    return found | _arithmetic(comm) if comm.rank == 0 else {}


def _median_time(comm: Comm, action: Callable[[], object], repeats: int) -> float:
    action()  # first touches of memory, and TCP's slow start
    times = []
    for _ in range(repeats):
        start = comm.time()
        action()
        times.append(comm.time() - start)
    return statistics.median(times)


def _curve(pair: Comm) -> list[tuple[int, float]]:
    """One-way times, as half of a round trip."""
    buffer, curve = pair.empty(_SIZES[-1], "uint8"), list[tuple[int, float]]()
    for size in _SIZES:
        x, other = buffer[:size], 1 - pair.rank

        def round_trip(x: Any = x, other: int = other) -> None:
            if pair.rank == 1:
                pair.recv(x, other)
            pair.isend(x, other).wait()
            if pair.rank == 0:
                pair.recv(x, other)

        seconds = np.array([_median_time(pair, round_trip, 21 if size <= 1 << 16 else 3) / 2])
        pair.broadcast(seconds)
        curve.append((size, max([float(seconds[0]), *(earlier for _, earlier in curve)])))
        if seconds[0] > _LONG_ENOUGH:
            break
    return curve


def _message_cost(pair: Comm) -> float:
    """The gap between empty messages that are sent without waiting."""

    def burst() -> None:
        for _ in range(_BURST):
            pair.isend(NOTHING, 1) if pair.rank == 0 else pair.recv(NOTHING, 0)
        pair.barrier()

    return _median_time(pair, burst, 5) / _BURST


def _arithmetic(comm: Comm) -> dict[str, float]:
    weights, grads, state = np.ones(1 << 21, "float32"), np.ones(1 << 21, "float32"), dict[str, Any]()
    optimizer, x, w = SGD(momentum=0.9), np.ones((32, 1024), "float32"), np.ones((1024, 1024), "float32")
    update = _median_time(comm, lambda: optimizer.update(weights, grads, state), 9)
    return {
        "memory": optimizer.cost(weights).bytes / update,
        "flops": 2 * len(x) * w.size / _median_time(comm, lambda: x @ w.T, 9),
        "launch": _median_time(comm, lambda: np.maximum(x[:, :64] + 1, 0), 51),
    }
