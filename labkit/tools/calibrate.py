"""Measuring a real cluster, to make a virtual one that predicts it."""

import statistics
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from labkit.comm.allreduce import host_groups
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.errors import ConfigError
from labkit.optimizer import SGD
from labkit.runs.runtimes import runtime_for
from labkit.runs.spmd import spmd

_SIZES = [0, *(4**power for power in range(5, 14))]  # bytes: nothing, then 1 KiB to 64 MiB
_LONG_ENOUGH = 0.1  # seconds; larger messages than one that takes this long tell nothing new
_STREAM = 1 << 22  # bytes to send of each size, if that is neither too few messages nor too many


def calibrate(cluster: Any = None, *, transport: str = "auto") -> VirtualCluster:
    """Time messages of many sizes between two hosts, and a rank's arithmetic. It takes a few seconds.

    All hosts are taken to be like those two. On one host, each process counts as a host of its own.
    """
    runtime = runtime_for(cluster)
    if runtime.clock != "measured":
        raise ConfigError("calibrate measures a real cluster, and this one is virtual already.")
    capacity = runtime.capacity()
    workers = 2 if capacity is None else capacity
    if workers < 2:
        raise ConfigError(f"calibrate needs at least 2 Dask workers, and the cluster has {workers}.")
    results = spmd(_measure, workers=workers, cluster=cluster, transport=transport, name="calibrate")
    found, per_host = results[0], Counter(results.run._record.info.hosts["worker"])
    curve, message_cost = found["curve"], found["curve"][0][1]
    latency = max(found["one_way"] - message_cost, 0)
    layout: dict[str, Any] = {"hosts": capacity}
    if len(per_host) > 1:
        layout = {"hosts": len(per_host), "gpus_per_host": max(per_host.values())}
    return VirtualCluster(
        gpu="cpu",
        bandwidth=f"{_rate(curve) * 8 / 1e9:.4g} Gbit/s",
        link_efficiency=1,
        latency=f"{latency * 1e6:.4g} us",
        message_cost=f"{message_cost * 1e6:.4g} us",
        curve=tuple((size, float(f"{latency + seconds:.5g}")) for size, seconds in curve),
        unfairness=round(min(found.get("unfairness", 0), 2), 2),
        bus_bandwidth=f"{_rate(found.get('bus', curve)) / 1e9:.4g} GB/s",
        server_bandwidth=f"{found['memory'] / 1e9:.4g} GB/s",
        memory_bandwidth=f"{found['memory'] / 1e9:.4g} GB/s",
        tflops=float(f"{found['flops'] / 1e12:.4g}"),
        launch_time=f"{found['launch'] * 1e6:.4g} us",
        **layout,
    )


def _rate(curve: list[tuple[int, float]]) -> float:
    """Bytes a second at the largest size, where fixed costs matter least."""
    return curve[-1][0] / curve[-1][1]


def _measure(comm: Comm) -> dict[str, Any]:
    """Rank 0 measures, with a partner on another host and one on its own. The others stay quiet."""
    others = range(1, comm.size)
    near = next((rank for rank in others if comm.hosts[rank] == comm.hosts[0]), None)
    far = next((rank for rank in others if comm.hosts[rank] != comm.hosts[0]), near)
    found: dict[str, Any] = {}
    if comm.rank in (0, far):
        pair = comm.group([0, far or 1], "far")
        found |= {"curve": _curve(pair), "one_way": _median_time(pair, pair.barrier, 51)}
    if near != far and near is not None and comm.rank in (0, near):
        found["bus"] = _curve(comm.group([0, near], "near"))
    _, leaders = host_groups(comm)
    if len(leaders) > 2 and comm.rank in leaders[:4]:
        found["unfairness"] = _unfairness(
            comm.group(leaders[:4], "crowd"), _rate(found["curve"]) if comm.rank == 0 else 0
        )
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
    """Each size's time in a stream of such messages, sent without waiting.

    A lone message would mislead: a rate limiter lets a burst through, and TCP starts slowly.
    """
    buffer, curve = pair.empty(_SIZES[-1], "uint8"), list[tuple[int, float]]()
    for size in _SIZES:
        count, gap = min(max(_STREAM // max(size, 1), 3), 200), np.zeros(1)
        if pair.rank == 0:
            wait_all(pair.isend(buffer[:size], 1) for _ in range(count))
        else:
            times = [(pair.recv(buffer[:size], 0), pair.time())[1] for _ in range(count)]
            gap[0] = (times[-1] - times[count // 3]) / (count - 1 - count // 3)
        pair.broadcast(gap, root=1)
        curve.append((size, max([float(gap[0]), *(earlier for _, earlier in curve)])))
        if gap[0] > _LONG_ENOUGH:
            break
    return curve


def _unfairness(crowd: Comm, rate: float) -> float:
    """The spread of the logarithms of hosts' shares of rank 0's link, when all talk with it at once."""
    crowd.broadcast(size := np.array([min(int(rate * 0.005), _STREAM)]))
    piece, pieces, variances = crowd.empty(size[0], "uint8"), 16, []
    for _ in range(12):
        crowd.barrier()
        if crowd.rank:
            wait_all(crowd.isend(piece, 0) for _ in range(pieces))
            for _ in range(pieces):
                crowd.probe(0).read()
            continue
        arrived: Counter[int] = Counter()
        shares: list[int] = []  # when the first has finished
        for _ in range(pieces * (crowd.size - 1)):
            (message := crowd.probe()).read()
            crowd.isend(piece, message.source)
            arrived[message.source] += 1
            if not shares and arrived[message.source] == pieces:
                shares = [max(arrived[rank], 1) for rank in range(1, crowd.size)]
        variances.append(np.log(shares).var(ddof=1))
    return float(np.sqrt(np.mean(variances))) if variances else 0.0


def _arithmetic(comm: Comm) -> dict[str, float]:
    weights, grads, state = np.ones(1 << 21, "float32"), np.ones(1 << 21, "float32"), dict[str, Any]()
    optimizer, x, w = SGD(momentum=0.9), np.ones((32, 1024), "float32"), np.ones((1024, 1024), "float32")
    update = _median_time(comm, lambda: optimizer.update(weights, grads, state), 9)
    return {
        "memory": optimizer.cost(weights).bytes / update,
        "flops": 2 * len(x) * w.size / _median_time(comm, lambda: x @ w.T, 9),
        "launch": _median_time(comm, lambda: np.maximum(x[:, :64] + 1, 0), 51),
    }
