"""One clock for all ranks, whatever their hosts' own clocks say."""

import itertools
import time

import msgpack

from labkit.comm.channel import NOTHING
from labkit.comm.endpoint import Endpoint

_TRIPS = 5


def common_origin(endpoint: Endpoint) -> float:
    """The run's start, on this process's `perf_counter`. It returns on all ranks together.

    Each rank learns how far rank 0's clock is from its own by the quickest of a few round trips.
    """

    def tell(peer: int, moment: float) -> None:
        endpoint.post(NOTHING, peer, "clock", msgpack.packb(moment), 0)

    def hear(peer: int) -> float:
        return msgpack.unpackb(endpoint.take("clock", peer).header)

    peers = range(1, len(endpoint.hosts))
    if endpoint.address == 0:
        for peer, _ in itertools.product(peers, range(_TRIPS)):
            hear(peer)
            tell(peer, time.perf_counter())
        origin = time.perf_counter()
        for peer in peers:
            tell(peer, origin)
        return origin
    estimates = []
    for _ in range(_TRIPS):
        tell(0, asked := time.perf_counter())
        theirs, answered = hear(0), time.perf_counter()
        estimates.append((answered - asked, (asked + answered) / 2 - theirs))
    trip, offset = min(estimates)
    same_clock = abs(offset) <= trip / 2  # as on one machine, where the estimate would only add error
    return hear(0) + (0 if same_clock else offset)
