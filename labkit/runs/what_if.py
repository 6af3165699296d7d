"""Predictions: a run again on the virtual cluster with something changed, and its fixes in order of gain."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from labkit.analysis.steady import SteadyState
from labkit.config import units
from labkit.config.cluster import VirtualCluster
from labkit.config.settings import Config
from labkit.errors import ConfigError, RunError
from labkit.kvstore.registry import kind_of
from labkit.predict import replay
from labkit.predict.replay import Replay
from labkit.runs.launch import start
from labkit.runs.profile import Profile
from labkit.runs.run import Run

_FITS = 4  # virtual runs, at most, to find a measured run's bandwidth
_replays: WeakKeyDictionary[Run, Replay] = WeakKeyDictionary()


def what_if(run: Run, changes: dict[str, Any]) -> Run:
    base = _changed(_replay_of(run), changes)
    words = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "name") or "replayed"
    return start({"name": f"what if {words}"[:100]} | base.settings, base.cluster).wait()


def fixes(run: Run) -> pd.DataFrame:
    base = _replay_of(run)
    before, rows = _simulate(base).throughput, []
    for fix, changes, catch in _candidates(base):
        with suppress(ConfigError):  # it does not go with this run's other settings
            after = _simulate(_changed(base, changes)).throughput
            rows.append((fix, after / before, after, changes, catch))
    table = pd.DataFrame(rows, columns=["fix", "speedup", "throughput", "changes", "catch"])
    return table.sort_values("speedup", ascending=False, kind="stable", ignore_index=True)


def _candidates(base: Replay) -> Iterator[tuple[str, dict[str, Any], str]]:
    settings, cluster = base.settings, base.cluster
    kvstore, workers, served = settings["kvstore"], settings["workers"], kind_of(settings["kvstore"]).servers
    if settings["stragglers"] or cluster.slow_hosts or cluster.slow_links:
        yield "mend what is slow", {"stragglers": (), "slow_hosts": {}, "slow_links": {}}, ""
    if not settings["overlap"]:
        yield "overlap", {"overlap": True}, ""
    if settings["bucket_mb"] > (smaller := settings["model"].megabytes / 8):
        yield "smaller buckets", {"bucket_mb": float(f"{smaller:.2g}")}, ""
    if served and not settings["priority"]:
        yield "send first layers first", {"priority": True}, ""
    if served and settings["placement"] != "balanced":
        yield "balance the shards", {"placement": "balanced"}, ""
    if served and settings["servers"] < workers:
        yield "a server for each worker", {"servers": workers}, "more machines"
    if kvstore != "allreduce":
        yield "allreduce", {"kvstore": "allreduce"}, ""
    if kvstore != "dist_async":
        yield "asynchronous servers", {"kvstore": "dist_async"}, "stale gradients"
    if kvstore != "local_sgd":
        yield "local SGD", {"kvstore": "local_sgd"}, "replicas drift between averages"
    if not settings["compression"]:
        yield "16-bit gradients", {"compression": "fp16"}, "rounding"
    yield "twice the batch", {"batch_size": 2 * settings["batch_size"]}, "fewer updates an epoch"
    yield "a faster network", {"network": "infiniband"}, "new hardware"


def _changed(base: Replay, changes: dict[str, Any]) -> Replay:
    changes = dict(changes)
    cluster = changes.pop("cluster", base.cluster)
    if not isinstance(cluster, VirtualCluster):
        raise ConfigError("what_if predicts on a labkit.VirtualCluster; to try a real one, use labkit.train.")
    hardware = {name: changes.pop(name) for name in VirtualCluster.model_fields if name in changes}
    settings = dict(base.settings)
    if base.unfitted and hardware.keys() & {"gpu", "tflops"}:  # measured times are of the old device
        settings["model"], cluster = base.unfitted, cluster.replace(memory_bandwidth=None, launch_time=None)
    if "model" in changes and not isinstance(changes["model"], Profile):
        raise ConfigError('what_if trains nothing, so its model is a Profile: try labkit.Profile("vgg16").')
    if "global_batch_size" in changes:
        del settings["batch_size"]
    if "workers" in changes:
        settings["rank_order"] = None
    kind = kind_of(changes.get("kvstore", settings["kvstore"]))
    if "kvstore" in changes:  # drop what the new store would refuse
        settings["servers"] = settings["servers"] or None
        settings["priority"] &= kind.servers
        settings["algorithm"] = settings["algorithm"] if kind.takes_algorithm else "auto"
    settings["stragglers"] = _still_there(base.settings, settings | changes, kind.servers)
    return Replay(settings | changes, cluster.replace(**hardware))


def _still_there(old: dict[str, Any], new: dict[str, Any], served: bool) -> list[Any]:
    """Stragglers whose rank still exists, and is still a worker or a server as it was."""

    def exists(rank: int, phase: str) -> bool:
        if phase == "update" and served != kind_of(old["kvstore"]).servers:
            return False
        count = (new["servers"] or 1) if phase == "update" and served else new["workers"]
        return not isinstance(count, int) or rank < count

    return [each for each in map(dict, old["stragglers"]) if exists(each["rank"], each["phase"])]


def _simulate(base: Replay) -> Run:
    return start(base.settings, base.cluster, saved=False).wait()


def _replay_of(run: Run) -> Replay:
    record = run._record
    if record.info.live:
        raise RunError(f"The run is {run.status}; what_if needs one that has ended. Call run.wait() first.")
    if not isinstance(run.config, Config):
        raise ConfigError("what_if is for training runs, and this one has no steps.")
    if run._driver is None and (lost := {"kvstore", "compression", "algorithm"} & set(record.info.described)):
        raise ConfigError(f"This run's {lost.pop()} was your own code, which a saved run does not hold.")
    if run not in _replays:
        if run.clock == "virtual" and record.info.cluster:
            _replays[run] = replay.of_virtual(record, run.config)
        else:
            _replays[run] = _fitted(replay.of_measured(steady := SteadyState(record), run.config), steady)
    return _replays[run]


def _fitted(base: Replay, steady: SteadyState) -> Replay:
    """Adjust the bandwidth until the replay waits for communication as long as the run did."""
    if steady.alone:
        return base
    for _ in range(_FITS):
        replayed = SteadyState(_simulate(base)._record)
        if abs(miss := replayed.step - steady.step) < 0.02 * steady.step:
            break
        wanted = max(replayed.exposed - miss, replayed.exposed / 10, 1e-9)
        # Only part of a transfer is exposed, and that part changes faster than the whole: so go gently.
        change = min(max(replayed.exposed / wanted, 0.2), 10) ** 0.8
        base = base.at(units.bytes_per_second(base.cluster.bandwidth) * change)
    return base
