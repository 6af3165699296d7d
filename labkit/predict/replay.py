"""A finished run as a `Profile` on a virtual cluster, to be tried again with something changed."""

import math
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from labkit.analysis import evidence, stragglers
from labkit.analysis.steady import SteadyState
from labkit.config.cluster import VirtualCluster
from labkit.config.settings import Config
from labkit.config.straggler import Straggler
from labkit.device import Cost
from labkit.errors import ConfigError
from labkit.nn.model import LayerInfo
from labkit.optimizer import OPTIMIZERS
from labkit.record.record import Record
from labkit.runs.profile import Profile

# The settings that bear on a run's speed.
_KEPT = (
    "workers", "servers", "colocate", "rank_order", "seed", "kvstore", "placement", "max_lag", "local_steps",
    "batch_size", "accumulate", "optimizer", "clip_norm", "overlap", "priority", "bucket_mb", "algorithm",
    "compression", "dtype", "stragglers",
)  # fmt: skip
_STEPS = 16
_INSTANT: dict[str, Any] = {
    "gpu": "cpu",
    "latency": "0 us",
    "message_cost": "0 us",
    "launch_time": "0 us",
    "link_efficiency": 1,
}


@dataclass(frozen=True)
class Replay:
    settings: dict[str, Any]
    cluster: VirtualCluster
    unfitted: Profile | None = None  # of a measured run: its model, timed by FLOPs

    def at(self, bandwidth: float) -> "Replay":
        return replace(self, cluster=self.cluster.replace(bandwidth=f"{bandwidth / 1e6:.3f} MB/s"))


def settings_of(record: Record, config: Config) -> dict[str, Any]:
    """As they stood at the run's end."""
    settings = {name: getattr(config, name) for name in _KEPT} | {"steps": _STEPS}
    for change in record.info.changes:
        settings |= {name: value for name, value in change["settings"].items() if name in _KEPT}
        if whole := change["settings"].get("global_batch_size"):
            settings["batch_size"] = math.ceil(whole / config.workers / config.accumulate)
    return settings


def of_virtual(record: Record, config: Config) -> Replay:
    settings = settings_of(record, config) | {"model": Profile._of(_layers(record))}
    return Replay(settings, VirtualCluster._from_json(record.info.cluster))


def of_measured(steady: SteadyState, config: Config) -> Replay:
    """Compute takes what it took the median worker. Links get the bandwidth that would explain the wait."""
    if steady.steps.empty or steady.spans.empty:
        raise ConfigError("what_if needs the times of a run's phases, and this run has none.")
    record, settings = steady.record, settings_of(steady.record, config)
    layers = _layers(record) or _buckets(steady)
    if record.info.source:
        samples = int(steady.steps["samples"].median())
        settings |= {
            "kvstore": config.kvstore or "dist_sync",
            "batch_size": samples,
            "bucket_mb": 0,
            "servers": 1,
        }
    own = stragglers.own_work(steady).groupby("rank").mean()
    usual, samples = own.quantile(0.5, interpolation="lower"), settings["batch_size"] * settings["accumulate"]
    backward = usual.get("backward", 0.0)
    forward = usual.drop(
        ["update", "backward"], errors="ignore"
    ).sum()  # with all else that precedes backward
    if steady.alone:  # it waited only for its own threads
        forward += steady.exposed
    model = Profile._of(_timed(layers, forward / samples, backward / samples))
    settings |= {"model": model, "stragglers": _slow_workers(steady, own - usual)}

    nbytes, workers = 4 * model.parameters, settings["workers"]
    update: float = OPTIMIZERS[settings["optimizer"]].passes() * nbytes  # bytes that it streams
    speeds: dict[str, Any] = {}
    if len(servers := evidence.servers(steady)):
        streamed = (3 * nbytes + update) * workers if not steady.in_step else 3 * nbytes * workers + update
        slow = _slow_servers(servers, steady.step)
        settings["stragglers"] += slow
        working = servers["working"].sum() - sum(each.delay for each in slow)
        speeds["server_bandwidth"] = f"{streamed / max(working, 1e-9) / 1e6:.3f} MB/s"
        speeds["memory_bandwidth"] = "1000000 GB/s"
    else:
        update /= workers if settings["kvstore"] == "zero" else 1
        speed = f"{update / max(usual['update'], 1e-9) / 1e6:.3f} MB/s"
        speeds = {"memory_bandwidth": speed, "server_bandwidth": speed}
    unfitted = Profile._of(layers) if any(layer.forward.flops for layer in layers) else None
    if steady.alone:  # no link was measured, so it gets the default network
        return Replay(settings, VirtualCluster(gpu="cpu", launch_time="0 us", **speeds), unfitted)
    replay = Replay(settings, VirtualCluster(**_INSTANT | speeds), unfitted)
    return replay.at(2 * nbytes / max(steady.exposed, steady.step / 100))


def _layers(record: Record) -> list[LayerInfo]:
    return [
        LayerInfo(layer["name"], layer["tensors"], Cost(**layer["forward"]), Cost(**layer["backward"]))
        for layer in record.info.layers
    ]


def _buckets(steady: SteadyState) -> list[LayerInfo]:
    """A trace tells nothing of layers, so each collective of a step stands for one."""
    transfers = steady.transfers[steady.transfers["row"] >= 0]
    counts = transfers["row"].value_counts()
    usual = transfers[transfers["row"].isin(counts[counts == counts.quantile(0.5, "higher")].index[:1])]
    sizes: list[Any] = usual[usual["bytes"] > 0].sort_values("start", ascending=False)["bytes"].tolist()
    if not sizes:
        raise ConfigError("what_if needs the sizes of a run's transfers, and this source does not give them.")
    return [
        LayerInfo(f"bucket{n}", {f"bucket{n}": (max(size // 4, 1),)}, Cost(seconds=size), Cost(seconds=size))
        for n, size in enumerate(sizes)
    ]


def _timed(layers: list[LayerInfo], forward: float, backward: float) -> list[LayerInfo]:
    """Share one sample's seconds among the layers, as their costs were shared."""
    weights = [layer.forward.seconds or layer.forward.flops or 1e-12 for layer in layers]
    shares = [weight / sum(weights) for weight in weights]
    return [
        replace(layer, forward=Cost(forward * share), backward=Cost(backward * share))
        for layer, share in zip(layers, shares, strict=True)
    ]


def _slow_workers(steady: SteadyState, excess: pd.DataFrame) -> list[Straggler]:
    """`excess` is each worker's seconds in each phase, beyond those that the replay gives to all."""
    if not (found := stragglers.straggler(steady)):
        return []
    over: Any = excess.loc[found.rank]
    phase: Any = found.phase if found.phase in ("forward", "backward", "copy", "update") else "data"
    return [Straggler(rank=found.rank or 0, phase=phase, delay=max(over.sum(), over[found.phase]))]


def _slow_servers(servers: pd.DataFrame, step: float) -> list[Straggler]:
    """Those that take far longer over each byte than the usual one does."""
    pace = (servers["working"] / servers["bytes_in"]).quantile(0.5, "lower")
    over: Any = servers["working"] - pace * servers["bytes_in"]
    slow = over[(over > servers["working"] / 2) & (over > 0.1 * step)]
    return [Straggler(rank=server, phase="update", delay=delay) for server, delay in slow.items()]
