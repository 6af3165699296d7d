"""The virtual runtime, as the caller sees it."""

from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.errors import ConfigError
from labkit.record.record import Record
from labkit.runtime.job import Execution, Job
from labkit.runtime.runtime import Runtime
from labkit.runtime.virtual import process
from labkit.runtime.virtual.hardware import hosts_of


class VirtualRuntime(Runtime):
    clock = "virtual"
    times_flops = True

    def __init__(self, cluster: VirtualCluster):
        self._cluster = cluster

    def check(self, deployment: Deployment) -> None:
        hosts_of(self._cluster, deployment)
        if deployment.device == "gpu":
            raise ConfigError("device is for real clusters; a VirtualCluster has gpu= instead.")
        if deployment.transport != "auto":
            raise ConfigError("transport is for real clusters; a VirtualCluster has network= instead.")

    def uses_callers_memory(self, real_weights: bool) -> bool:
        return real_weights

    def cores(self, latest: Record | None) -> None:
        return None

    def warm_up(self, ranks: int) -> None:
        """A simulation starts at once."""

    def execute(self, job: Job, record: Record) -> Execution:
        return process.execute(job, record, self._cluster)
