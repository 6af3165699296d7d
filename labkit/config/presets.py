"""Networks and GPUs by name. docs/virtual-cluster.md gives each figure's source or fit."""

import math
from dataclasses import dataclass

# Fitted, and the same for every model and preset.
COMPUTE_EFFICIENCY = 0.43  # of a GPU's peak FLOPs, in training
BUS_EFFICIENCY = 0.22  # of a link's peak, when all of a host's GPUs copy through one root
SERVER_BANDWIDTH = 12e9  # bytes a second that a server streams through memory as it sums and updates

STORAGE_BANDWIDTH = 1e9  # at which each rank writes its part of a checkpoint; assumed
DETECTION_TIME = 0.5  # until a dead process is noticed: the interval at which a real run looks
RESTART_TIME = 1.0  # from then until new ranks start; about what a small run takes on one machine
LAUNCH_TIME = 5e-6  # seconds to start a kernel; assumed


@dataclass(frozen=True)
class Network:
    bits_per_second: float
    efficiency: float  # the payload's share of the wire
    latency: float  # seconds
    message_cost: float  # seconds for which a message occupies its sender
    rdma: bool = False  # the card reads and writes GPU memory itself


def _ethernet(gigabits: int) -> Network:
    return Network(gigabits * 1e9, efficiency=1448 / 1538, latency=50e-6, message_cost=5e-6)


def _infiniband(gigabits: int) -> Network:
    return Network(gigabits * 1e9, efficiency=0.98, latency=1e-6, message_cost=1e-6, rdma=True)


NETWORKS = {f"{gigabits}gbe": _ethernet(gigabits) for gigabits in (1, 10, 25, 100)} | {
    "infiniband": _infiniband(200),
    "infiniband-edr": _infiniband(100),
    "infiniband-ndr": _infiniband(400),
}


@dataclass(frozen=True)
class Gpu:
    """Peak figures. Bandwidths are in bytes a second, one way."""

    flops: float  # float32, without tensor cores
    half_flops: float  # in 16 bits, with them, and without sparsity
    memory: float  # bytes
    memory_bandwidth: float
    to_host: float | None  # None: not a GPU, so arrays are in the host's memory already
    to_peer: float


_GIB = 2**30  # which is what a card's "GB" means
GPUS = {
    "k80": Gpu(4.37e12, 4.37e12, 12 * _GIB, 240e9, to_host=16e9, to_peer=16e9),  # one of the board's two GPUs
    "p100": Gpu(10.6e12, 21.2e12, 16 * _GIB, 732e9, to_host=16e9, to_peer=16e9),
    "v100": Gpu(15.7e12, 125e12, 16 * _GIB, 900e9, to_host=16e9, to_peer=150e9),
    "a100": Gpu(19.5e12, 312e12, 80 * _GIB, 2039e9, to_host=32e9, to_peer=300e9),
    "h100": Gpu(67e12, 989e12, 80 * _GIB, 3350e9, to_host=64e9, to_peer=450e9),
    "cpu": Gpu(0.1e12, 0.1e12, math.inf, SERVER_BANDWIDTH, to_host=None, to_peer=25e9),  # one core; assumed
}
