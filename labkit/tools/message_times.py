"""The time of one message, worked out from those of whole allreduces.

Each allreduce's time is shared out among the messages that labkit's own would send at its size, over the link
that limits it: the bus of a lone host, or else the network.
"""

import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from labkit.comm.allreduce import choose_algorithm, hierarchical_allreduce, ring_allreduce
from labkit.importers.nccl_tests import AllreduceTimes

_LATENCY_SHARE = 0.9  # of the quickest time; the rest is left for the messages
_INSTANT = 1e-9  # seconds; stands in for none at all
_ROUNDS = 300  # of the fit


class _Path(NamedTuple):
    """Events of an allreduce that come one after another."""

    latencies: int
    messages: dict[float, int]  # how many of each size


class _Row(NamedTuple):
    seconds: float
    is_ring: bool
    paths: list[_Path]  # the longest of them gives its time


def fit_latency(times: AllreduceTimes) -> float:
    """Of a network: nearly the most that leaves no allreduce longer than it was measured."""
    return _LATENCY_SHARE * min(row.seconds / path.latencies for row in _rows(times) for path in row.paths)


def fit_messages(times: AllreduceTimes, latency: float) -> dict[int, float]:
    """By its bytes, which rise, the seconds for which a message holds the link."""
    rows = _rows(times)
    of_rings = {}
    for row in rows:
        if row.is_ring:  # its messages are all of one size, so it gives that size's time outright
            (chunk,) = row.paths[0].messages
            by_path = [_on_link(row, path, latency) / path.messages[chunk] for path in row.paths]
            of_rings[math.ceil(chunk)] = min(by_path)
    return _smaller_messages(of_rings, [row for row in rows if not row.is_ring], latency) | of_rings


def _rows(times: AllreduceTimes) -> list[_Row]:
    return [_row(size, seconds, times) for size, seconds in times.seconds.items()]


def _row(size: int, seconds: float, times: AllreduceTimes) -> _Row:
    ranks = times.hosts * times.gpus_per_host
    comm: Any = SimpleNamespace(size=ranks, hosts=[rank // times.gpus_per_host for rank in range(ranks)])
    array: Any = SimpleNamespace(nbytes=size)
    algorithm = choose_algorithm(comm, array)
    if algorithm is ring_allreduce:
        paths = _ring(size, times.hosts, times.gpus_per_host)
    elif algorithm is hierarchical_allreduce:
        paths = _ring(size, times.hosts, gpus_per_host=1)  # among the hosts' leaders
    else:
        paths = [_halving_doubling(size, ranks, share_a_bus=times.hosts == 1)]
    return _Row(seconds, algorithm is ring_allreduce, paths)


def _ring(size: int, hosts: int, gpus_per_host: int) -> list[_Path]:
    ranks = hosts * gpus_per_host
    rounds = 2 * (ranks - 1)
    chunk = size / ranks
    if hosts == 1:  # the bus carries every rank's messages
        return [_Path(0, {chunk: rounds * ranks})]
    # A card sends a chunk in every round. And one chunk, going round, crosses to every host in turn.
    crossings = math.ceil(rounds / gpus_per_host)
    rounds_within_hosts = (crossings - 1) * (gpus_per_host - 1)
    return [_Path(1, {chunk: rounds}), _Path(crossings, {chunk: rounds - rounds_within_hosts})]


def _halving_doubling(size: int, ranks: int, share_a_bus: bool) -> _Path:
    halvings = ranks.bit_length() - 1
    core = 1 << halvings
    messages = {size / 2**depth: 2 * (core if share_a_bus else 1) for depth in range(1, halvings + 1)}
    if ranks > core:
        messages[size] = 2 * (ranks - core if share_a_bus else 1)
    if share_a_bus:
        return _Path(0, messages)
    return _Path(1 + sum(messages.values()), messages)  # it starts with an empty message to a neighbour


def _on_link(row: _Row, path: _Path, latency: float) -> float:
    return max(row.seconds - path.latencies * latency, _INSTANT)


def _smaller_messages(known: dict[int, float], rows: list[_Row], latency: float) -> dict[int, float]:
    """The times of smaller messages, which fit the other rows as well as the `known` ones allow."""
    paths = [max(row.paths) for row in rows]
    sent = {math.ceil(size) for path in paths for size in path.messages}
    free = sorted(size for size in sent if size < min(known, default=math.inf))
    if not free:
        return {}
    sizes = [*free, *sorted(known)]
    counts = np.array([_counts(path, sizes) for path in paths])  # a row of the table, a size of the curve
    wanted = np.array([_on_link(row, path, latency) for row, path in zip(rows, paths, strict=True)])

    # Each time is scaled by how far the rows that send its size fall short. So none can turn negative.
    first_guess = wanted.min() / counts.sum(axis=1).max()
    seconds = np.array([known.get(size, first_guess) for size in sizes])
    senders = counts[:, : len(free)]
    for _ in range(_ROUNDS):
        shortfall = wanted / (counts @ seconds)
        seconds[: len(free)] *= shortfall @ senders / senders.sum(axis=0)
    return {size: max(float(time), _INSTANT) for size, time in zip(free, seconds, strict=False)}


def _counts(path: _Path, sizes: list[int]) -> np.ndarray:
    """How many messages of each of these sizes the path has. One between two sizes counts as part of each."""
    sent = np.ceil(list(path.messages))
    shares = np.array([np.interp(sent, sizes, only_this) for only_this in np.eye(len(sizes))])
    return shares @ list(path.messages.values())
