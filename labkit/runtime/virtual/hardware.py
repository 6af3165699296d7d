"""A `VirtualCluster` in numbers, and where a run's ranks sit in it."""

import math
from collections.abc import Collection

import numpy as np

from labkit.config import presets, units
from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.config.limits import MOST_RANKS
from labkit.errors import ConfigError


class Hardware:
    """Sustained figures, in seconds and bytes."""

    def __init__(self, cluster: VirtualCluster):
        network, gpu = presets.NETWORKS[cluster.network], presets.GPUS[cluster.gpu]
        line_rate = _bandwidth(cluster.bandwidth, network.bits_per_second / 8)
        self.bandwidth = line_rate * (cluster.link_efficiency or network.efficiency)
        self.latency = _time(cluster.latency, network.latency)
        self.message_cost = _time(cluster.message_cost, network.message_cost)
        self.rdma = network.rdma

        self.has_gpus = gpu.to_host is not None
        self.staging_bandwidth = (gpu.to_host or math.inf) * presets.BUS_EFFICIENCY
        self.bus_bandwidth = _bandwidth(cluster.bus_bandwidth, gpu.to_peer * presets.BUS_EFFICIENCY)
        self.server_bandwidth = _bandwidth(cluster.server_bandwidth, presets.SERVER_BANDWIDTH)
        self.memory_bandwidth = _bandwidth(cluster.memory_bandwidth, gpu.memory_bandwidth)
        self.flops = cluster.tflops * 1e12 if cluster.tflops else gpu.flops * presets.COMPUTE_EFFICIENCY
        self.half_flops = self.flops if cluster.tflops else gpu.half_flops * presets.COMPUTE_EFFICIENCY
        self.memory = gpu.memory if cluster.memory is None else units.size_in_bytes(cluster.memory)
        self.launch_time = _time(cluster.launch_time, presets.LAUNCH_TIME)
        self.storage_bandwidth = _bandwidth(cluster.storage_bandwidth, presets.STORAGE_BANDWIDTH)
        self.restart_time = _time(cluster.restart_time, presets.RESTART_TIME)
        self._curve = np.array(cluster.curve).T
        self._bus_curve = np.array(cluster.bus_curve).T

    def wire_bytes(self, nbytes: int) -> float:
        """How much of the link a message uses up: its size, unless a measured curve says otherwise."""
        if not self._curve.size:
            return nbytes
        sizes, times = self._curve
        on_wire = float(np.interp(nbytes, sizes, times)) - self.latency - self.message_cost
        return max(on_wire, 0) * self.bandwidth + max(nbytes - float(sizes[-1]), 0)

    def bus_bytes(self, nbytes: int) -> float:
        """The same, for a host's bus."""
        if not self._bus_curve.size:
            return nbytes
        sizes, times = self._bus_curve
        return float(np.interp(nbytes, sizes, times)) * self.bus_bandwidth + max(nbytes - float(sizes[-1]), 0)


def _bandwidth(given: str | None, preset: float) -> float:
    return preset if given is None else units.bytes_per_second(given)


def _time(given: str | None, preset: float) -> float:
    return preset if given is None else units.seconds(given)


def slots_of(deployment: Deployment, lost_slots: Collection[int]) -> list[int]:
    """Each worker's GPU. They are numbered host by host, and workers take the first that still work."""
    sound = [slot for slot in range(deployment.workers + len(lost_slots)) if slot not in lost_slots]
    return [sound[place] for place in deployment.rank_order or range(deployment.workers)]


def room_for_workers(cluster: VirtualCluster, deployment: Deployment, lost_slots: Collection[int]) -> int:
    """How many workers the cluster could hold, beside any servers that must be apart."""
    if cluster.hosts is None:
        return MOST_RANKS
    slots = (cluster.hosts - _hosts_for_servers(deployment)) * cluster.gpus_per_host
    return slots - sum(slot < slots for slot in lost_slots)


def hosts_of(cluster: VirtualCluster, deployment: Deployment, lost_slots: Collection[int] = ()) -> list[int]:
    """The host of each address. Workers fill hosts in order; servers get the spare ones, then share."""
    workers = [slot // cluster.gpus_per_host for slot in slots_of(deployment, lost_slots)]
    used = max(workers) + 1
    spare = deployment.servers if cluster.hosts is None else cluster.hosts - used
    if spare < _hosts_for_servers(deployment):
        needed = used + _hosts_for_servers(deployment)
        raise ConfigError(
            f"This run needs {needed} hosts, and the virtual cluster has hosts={cluster.hosts}."
        )

    apart = 0 if deployment.colocate is True else min(spare, deployment.servers)
    servers_apart = [used + server for server in range(apart)]
    shared = sorted(set(workers))
    colocated_servers = [shared[server % len(shared)] for server in range(deployment.servers - apart)]
    return workers + servers_apart + colocated_servers


def _hosts_for_servers(deployment: Deployment) -> int:
    return deployment.servers if deployment.colocate is False else 0
