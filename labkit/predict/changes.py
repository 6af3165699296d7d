"""A replay with something changed, and without whatever no longer goes with that."""

from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.errors import ConfigError
from labkit.kvstore.registry import traits_of
from labkit.nn.sizes_only import SizesOnlyBlueprint
from labkit.predict.replay import Replay


def changed(replay: Replay, changes: dict[str, Any]) -> Replay:
    """`changes` may mix a run's settings with those of a `VirtualCluster`."""
    changes = dict(changes)
    model = replay.model
    if replay.timed_by_flops and ("gpu" in changes or "tflops" in changes):
        model = replay.timed_by_flops  # the measured times are of the old device
        changes = {"memory_bandwidth": None, "launch_time": None} | changes
    cluster = changed_cluster(replay.cluster, changes)
    model = changes.pop("model", model)
    if not isinstance(model, SizesOnlyBlueprint):
        raise ConfigError('what_if trains nothing, so its model is a Profile: try labkit.Profile("vgg16").')
    return Replay(model, _still_valid(replay.settings, changes) | changes, cluster)


def changed_cluster(old: VirtualCluster, changes: dict[str, Any]) -> VirtualCluster:
    """It takes the changes that are the cluster's out of `changes`."""
    cluster = changes.pop("cluster", old)
    if not isinstance(cluster, VirtualCluster):
        raise ConfigError("what_if predicts on a labkit.VirtualCluster; to try a real one, use labkit.train.")
    hardware = {name: changes.pop(name) for name in VirtualCluster.model_fields if name in changes}
    return cluster.replace(**hardware)


def _still_valid(old: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The old settings, less those that the changes would clash with."""
    settings = dict(old)
    if "global_batch_size" in changes:
        del settings["batch_size"]
    if "workers" in changes:
        settings["rank_order"] = None
    if changes.get("tensor_parallel") == 1:
        settings["sequence_parallel"] = False
    if changes.get("pipeline_parallel") == 1 or changes.get("schedule", old["schedule"]) != old["schedule"]:
        settings |= {"schedule": "1f1b", "virtual_stages": 1}
    if "kvstore" in changes:
        traits = traits_of(changes["kvstore"])
        settings["servers"] = settings["servers"] or None
        if not traits.has_servers:
            settings["priority"] = False
        if "shard_size" not in traits.own_settings:
            settings["shard_size"] = None
        if "algorithm" not in traits.own_settings:
            settings["algorithm"] = "auto"
    stragglers = [dict(straggler) for straggler in old["stragglers"]]
    settings["stragglers"] = [each for each in stragglers if _still_exists(each, old, settings | changes)]
    return settings


def _still_exists(straggler: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether its rank is still there, and is still a worker or a server as it was."""
    ranks = new["workers"]
    if straggler["phase"] == "update":
        on_server = traits_of(new["kvstore"]).has_servers
        if on_server != traits_of(old["kvstore"]).has_servers:
            return False
        if on_server:
            ranks = new["servers"] or 1
    return not isinstance(ranks, int) or straggler["rank"] < ranks  # a bad count is refused later
