"""Train a model, and save the run."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from labkit.cli import clusters, mxnet, values
from labkit.errors import ConfigError, check_choice

# Every setting that a command line can express: how to read it, and its help.
_SETTINGS: dict[str, dict[str, tuple[Callable[[str], Any], str]]] = {
    "what to train": {
        "model": (str, "a built-in model (mlp)"),
        "dataset": (str, "a name or a path (digits)"),
        "label": (values.name_or_position, "the column of a table that has the labels"),
        "validation": (values.fraction_or_dataset, "a fraction to hold out, or a dataset"),
        "epochs": (int, "(20)"),
        "steps": (int, "of each worker; replaces the default epochs"),
        "max_seconds": (float, "end after this long"),
        "checkpoint_every": (int, "steps between checkpoints; one is always made at the end"),
        "resume": (str, "the folder of a run to continue"),
        "seed": (int, "(0)"),
        "name": (str, "of the run and its folder"),
        "top_k": (int, "for top-k accuracy (5)"),
    },
    "how to update": {
        "batch_size": (int, "of each worker (32)"),
        "global_batch_size": (int, "of all workers together"),
        "accumulate": (int, "backward passes a step (1)"),
        "optimizer": (str, "sgd, nag, adam, adamw or dcasgd (sgd)"),
        "lr": (float, "the learning rate (0.03)"),
        "momentum": (float, "(0.9)"),
        "lamda": (float, "how strongly dcasgd corrects a stale gradient (0.04)"),
        "wd": (float, "weight decay (0)"),
        "clip_norm": (float, "the largest norm of a gradient"),
        "lr_epochs": (values.numbers, "epochs at which the rate drops, such as 10,15"),
        "lr_factor": (float, "of each drop (0.1)"),
        "warmup_epochs": (float, "(0)"),
        "lr_scaling": (str, "linear or sqrt, with the number of workers"),
        "dtype": (str, "float32 or float16 (float32)"),
    },
    "how to exchange": {
        "kvstore": (str, "dist_sync, dist_async, dist_ssp, dist_device_sync, allreduce, zero or local_sgd"),
        "bucket_mb": (float, "(25)"),
        "algorithm": (str, "of allreduce: naive, ring, tree, halving_doubling or hierarchical (auto)"),
        "compression": (
            values.name_or_json,
            "fp16, bf16, 2bit, 1bit, topk or powersgd, or JSON with arguments",
        ),
        "placement": (str, "of shards: balanced or hashed (balanced)"),
        "max_lag": (int, "of dist_ssp (2)"),
        "local_steps": (int, "of local_sgd (4)"),
        "async_scale": (str, "global or local (global)"),
    },
    "where to run": {
        "workers": (int, "(2)"),
        "servers": (int, "(1 where the store has any)"),
        "rank_order": (values.numbers, "the place of each rank, such as 1,0"),
        "device": (str, "(auto)"),
        "transport": (str, "(auto)"),
        "timeout": (float, "seconds without progress (60)"),
        "queue_timeout": (float, "seconds waiting for Dask workers (600)"),
    },
}
_SWITCHES = {
    "scale_features": "bring large features to a size that trains (on)",
    "overlap": "send gradients during backward (on)",
    "priority": "send the first layers first, in slices (off)",
    "colocate": "put servers with the workers (only if there is no room apart)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def spellings(name: str) -> list[str]:
        flag = "--" + name.replace("_", "-")
        return [flag, *mxnet.FLAGS.get(flag, [])]

    groups = {title: parser.add_argument_group(title) for title in _SETTINGS}
    for title, settings in _SETTINGS.items():
        for name, (kind, text) in settings.items():
            metavar = {int: "N", float: "X"}.get(kind, "TEXT")  # type: ignore[call-overload]
            groups[title].add_argument(*spellings(name), dest=name, type=kind, help=text, metavar=metavar)
    what, _, exchange, where = groups.values()
    for name, text in _SWITCHES.items():
        group = {"colocate": where, "scale_features": what}.get(name, exchange)
        group.add_argument(*spellings(name), action=argparse.BooleanOptionalAction, help=text)
    what.add_argument("--profile", action="store_true", help="time the model's sizes, with no real gradients")
    what.add_argument("--samples-per-second", type=float, metavar="X", help="of one worker, with --profile")
    where.add_argument(
        "--straggler",
        "--stragglers",
        type=values.pairs,
        action="append",
        metavar="SPEC",
        help="such as rank=0,phase=data,delay=0.02",
    )
    where.add_argument(
        "--virtual",
        type=values.pairs,
        nargs="?",
        const={},
        metavar="SPEC",
        help="such as network=10gbe,gpu=v100",
    )
    parser.add_argument(
        *spellings("log_every"), type=int, default=20, metavar="N", help="steps a log line (20)"
    )
    parser.add_argument("--trace", type=Path, metavar="FILE", help="also write the timeline, for Perfetto")
    clusters.add_arguments(parser)
    mxnet.add_arguments(parser)


def to_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `launch`."""
    from labkit import Profile, VirtualCluster
    from labkit.kvstore.registry import STORES

    names = [*(name for group in _SETTINGS.values() for name in group), *_SWITCHES]
    settings = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    check_choice("kvstore", settings.get("kvstore", "dist_sync"), [*STORES, *mxnet.STORES])
    per_machine = mxnet.translate(arguments, settings)
    if arguments.straggler:
        settings["stragglers"] = arguments.straggler
    if arguments.virtual is not None:
        settings["cluster"] = VirtualCluster(**{"gpus_per_host": per_machine or 1} | arguments.virtual)
        if arguments.device is None:
            settings.pop("device", None)  # --gpus has been taken to mean virtual ones
    if arguments.profile:
        settings["model"] = Profile(
            settings.get("model", "resnet50"), samples_per_second=arguments.samples_per_second
        )
    elif arguments.samples_per_second is not None:
        raise ConfigError("--samples-per-second sets the speed of a --profile, which is missing.")
    return settings


def main(arguments: argparse.Namespace) -> int:
    from labkit.kvstore.registry import kind_of

    if arguments.log_every < 1:
        raise ConfigError(f"--log-every {arguments.log_every} is not valid: it counts steps, from 1 up.")
    settings = to_settings(arguments)
    if arguments.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = arguments.visible_gpus
    apart = kind_of(settings.get("kvstore", "dist_sync")).servers and settings.get("colocate") is False
    processes = settings.get("workers", 2) + (settings.get("servers", 1) if apart else 0)
    with clusters.opened(arguments, processes) as cluster:
        return _train(arguments, {"cluster": cluster} | settings)


def _train(arguments: argparse.Namespace, settings: dict[str, Any]) -> int:
    from labkit.analysis.summary import headline
    from labkit.cli.speedometer import print_speedometer
    from labkit.runs.launch import launch
    from labkit.runs.progress import show_bar

    run = launch(**settings)
    config = run.config
    print(
        f"{config.kvstore} with workers={config.workers} and servers={config.servers}; "
        f"batch: local {config.batch_size}, global {config.global_batch_size}",
        flush=True,
    )
    try:
        if sys.stdout.isatty() and sys.stderr.isatty():
            show_bar(run)
        else:
            print_speedometer(run, arguments.log_every)
    finally:
        print(f"{headline(run._record)}\nsaved in {run.path}", flush=True)
    if arguments.trace:
        try:
            run.export_trace(arguments.trace)
        except OSError as error:
            raise ConfigError(f"--trace {arguments.trace} cannot be written: {error.strerror}.") from None
    run.wait()
    return 0
