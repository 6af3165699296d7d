"""The one place that chooses between the two runtimes."""

from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.runtime.runtime import Runtime


def runtime_for(cluster: Any) -> Runtime:
    """From what the user gave as `cluster=`."""
    # Imported late: a virtual run has no use for Dask, which is slow to import.
    if isinstance(cluster, VirtualCluster):
        from labkit.runtime.virtual.runtime import VirtualRuntime

        return VirtualRuntime(cluster)
    from labkit.runtime.dask.runtime import DaskRuntime

    return DaskRuntime(cluster)
