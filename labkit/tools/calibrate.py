"""Measuring a real cluster, to make a virtual one that predicts it."""

import os
import re
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labkit.comm.allreduce import host_groups
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm
from labkit.config.cluster import VirtualCluster
from labkit.device import Array
from labkit.errors import ConfigError
from labkit.optimizer import SGD
from labkit.runs.runtimes import runtime_for
from labkit.runs.spmd import spmd
from labkit.tools.from_nccl_tests import cluster_from_nccl_tests

_SIZES = [0, *(4**power for power in range(5, 14))]  # bytes: nothing, then 1 KiB to 64 MiB
_LONG_ENOUGH = 0.1  # seconds; larger messages than one that takes this long tell nothing new
_STREAM = 1 << 22  # bytes to send of each size, if that is neither too few messages nor too many
_FEWEST_MESSAGES, _MOST_MESSAGES = 3, 200

# To measure unfairness, so many hosts talk with rank 0 at once, in so many rounds of so many pieces.
_CONTENDERS = 3
_ROUNDS = 12
_PIECES = 16
_PIECE_TIME = 0.005  # seconds
_MOST_UNFAIRNESS = 2


class _Point(NamedTuple):
    size: int  # bytes
    seconds: float  # that a message of this size takes, in a stream of them


class _Compute(NamedTuple):
    memory_bandwidth: float  # bytes a second
    flops: float
    launch_time: float  # seconds for a call to NumPy on a small array


@dataclass
class _Measurements:
    network: list[_Point]
    one_way: float  # seconds for a lone empty message
    bus: list[_Point]  # within a host
    unfairness: float
    compute: _Compute


def calibrate(cluster: Any = None, *, transport: str = "auto") -> VirtualCluster:
    """Measure a real cluster, and return a `VirtualCluster` that predicts it.

    It times messages of many sizes between two hosts, and one rank's arithmetic, which takes a few seconds.
    It takes all hosts to be like those two. If there is only one host, each process counts as a host.

    In place of a cluster, you can give the path of a file with the output of nccl-tests' `all_reduce_perf`.
    It then measures nothing, and fits those times. docs/virtual-cluster.md#calibration has more.
    """
    if _is_a_file(cluster):
        if transport != "auto":
            raise ConfigError("transport is for measuring a cluster, and a file has been measured already.")
        return cluster_from_nccl_tests(Path(cluster).expanduser())
    runtime = runtime_for(cluster)
    if runtime.clock != "measured":
        raise ConfigError("calibrate measures a real cluster, and this one is virtual already.")
    capacity = runtime.capacity()
    workers = 2 if capacity is None else capacity
    if workers < 2:
        raise ConfigError(f"calibrate needs at least 2 Dask workers, and the cluster has {workers}.")
    results = spmd(_measure, workers=workers, cluster=cluster, transport=transport, name="calibrate")
    workers_per_host = Counter(results.run._record.info.hosts["worker"])
    if len(workers_per_host) > 1:
        return _as_cluster(
            results[0], hosts=len(workers_per_host), gpus_per_host=max(workers_per_host.values())
        )
    return _as_cluster(results[0], hosts=capacity)


def _is_a_file(cluster: Any) -> bool:
    """A scheduler's address has a protocol or a port, so any other text names a file."""
    if isinstance(cluster, str):
        return not re.search(r"://|:\d+$", cluster)
    return isinstance(cluster, os.PathLike)


def _as_cluster(found: _Measurements, **layout: Any) -> VirtualCluster:
    message_cost = found.network[0].seconds  # that of an empty one
    latency = max(found.one_way - message_cost, 0)
    memory_bandwidth = f"{found.compute.memory_bandwidth / 1e9:.4g} GB/s"
    return VirtualCluster(
        gpu="cpu",
        bandwidth=f"{_rate(found.network) * 8 / 1e9:.4g} Gbit/s",
        link_efficiency=1,
        latency=f"{latency * 1e6:.4g} us",
        message_cost=f"{message_cost * 1e6:.4g} us",
        curve=tuple((size, float(f"{latency + seconds:.5g}")) for size, seconds in found.network),
        unfairness=round(min(found.unfairness, _MOST_UNFAIRNESS), 2),
        bus_bandwidth=f"{_rate(found.bus) / 1e9:.4g} GB/s",
        server_bandwidth=memory_bandwidth,
        memory_bandwidth=memory_bandwidth,
        tflops=float(f"{found.compute.flops / 1e12:.4g}"),
        launch_time=f"{found.compute.launch_time * 1e6:.4g} us",
        **layout,
    )


def _rate(curve: list[_Point]) -> float:
    """Bytes a second at the largest size, where fixed costs matter least."""
    largest = curve[-1]
    return largest.size / largest.seconds


def _measure(comm: Comm) -> _Measurements | None:
    """Rank 0 measures, with a partner on another host and one on its own. The others stay quiet."""
    near = [rank for rank in range(1, comm.size) if comm.hosts[rank] == comm.hosts[0]]
    far = [rank for rank in range(1, comm.size) if comm.hosts[rank] != comm.hosts[0]]
    partner = (far or near)[0]
    network: list[_Point] = []
    one_way = 0.0
    if comm.rank in (0, partner):
        pair = comm.group([0, partner], "far")
        network = _curve(pair)
        one_way = _median_time(pair, pair.barrier, repeats=51)

    bus = network
    if far and near and comm.rank in (0, near[0]):
        bus = _curve(comm.group([0, near[0]], "near"))

    _, leaders = host_groups(comm)
    crowd = leaders[: 1 + _CONTENDERS]
    unfairness = 0.0
    if len(crowd) > 2 and comm.rank in crowd:
        rate = _rate(network) if comm.rank == 0 else 0
        unfairness = _unfairness(comm.group(crowd, "crowd"), rate)

    if comm.rank != 0:
        return None
    return _Measurements(network, one_way, bus, unfairness, _compute(comm))


def _median_time(comm: Comm, action: Callable[[], object], repeats: int) -> float:
    action()  # first touches of memory, and TCP's slow start
    times = []
    for _ in range(repeats):
        start = comm.time()
        action()
        times.append(comm.time() - start)
    return statistics.median(times)


def _curve(pair: Comm) -> list[_Point]:
    """Each size's time in a stream of such messages, sent without waiting.

    A lone message would mislead: a rate limiter lets a burst through, and TCP starts slowly.
    """
    buffer = pair.empty(_SIZES[-1], "uint8")
    curve = []
    slowest = 0.0  # a larger message is never taken to be quicker
    for size in _SIZES:
        seconds = _time_in_stream(pair, buffer[:size])
        slowest = max(slowest, seconds)
        curve.append(_Point(size, slowest))
        if seconds > _LONG_ENOUGH:
            break
    return curve


def _time_in_stream(pair: Comm, message: Array) -> float:
    """The mean time between arrivals at rank 1, once the first third of the stream has warmed the way."""
    count = int(np.clip(_STREAM // max(message.nbytes, 1), _FEWEST_MESSAGES, _MOST_MESSAGES))
    gap = np.zeros(1)
    if pair.rank == 0:
        wait_all(pair.isend(message, 1) for _ in range(count))
    else:
        arrivals = []
        for _ in range(count):
            pair.recv(message, 0)
            arrivals.append(pair.time())
        gap[0] = np.diff(arrivals[count // 3 :]).mean()
    pair.broadcast(gap, root=1)
    return float(gap[0])


def _unfairness(crowd: Comm, rate: float) -> float:
    """The spread of the logarithms of hosts' shares of rank 0's link, when all talk with it at once."""
    size = np.array([min(int(rate * _PIECE_TIME), _STREAM)])
    crowd.broadcast(size)
    piece = crowd.empty(size[0], "uint8")
    variances = []
    for _ in range(_ROUNDS):
        crowd.barrier()
        if crowd.rank == 0:
            variances.append(np.log(_answer_pieces(crowd, piece)).var(ddof=1))
        else:
            wait_all(crowd.isend(piece, 0) for _ in range(_PIECES))
            for _ in range(_PIECES):
                crowd.probe(0).read()
    return float(np.sqrt(np.mean(variances))) if variances else 0.0


def _answer_pieces(crowd: Comm, piece: Array) -> list[int]:
    """Answer each piece with one. Return how many had come from each rank when the first had sent all."""
    arrived: Counter[int] = Counter()
    shares: list[int] = []
    for _ in range(_PIECES * (crowd.size - 1)):
        message = crowd.probe()
        message.read()
        crowd.isend(piece, message.source)
        arrived[message.source] += 1
        if not shares and arrived[message.source] == _PIECES:
            shares = [max(arrived[rank], 1) for rank in range(1, crowd.size)]
    return shares


def _compute(comm: Comm) -> _Compute:
    """An update is bound by memory, a matrix product by arithmetic, and a tiny operation by its launch."""
    optimizer = SGD(momentum=0.9)
    weights = np.ones(1 << 21, "float32")
    grads = np.ones(1 << 21, "float32")
    state: dict[str, Any] = {}
    update_time = _median_time(comm, lambda: optimizer.update(weights, grads, state), repeats=9)
    x = np.ones((32, 1024), "float32")
    w = np.ones((1024, 1024), "float32")
    product_time = _median_time(comm, lambda: x @ w.T, repeats=9)
    return _Compute(
        memory_bandwidth=optimizer.cost(weights).bytes / update_time,
        flops=2 * len(x) * w.size / product_time,
        launch_time=_median_time(comm, lambda: np.maximum(x[:, :64] + 1, 0), repeats=51),
    )
