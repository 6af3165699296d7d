"""Train a model, and save the run."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from labkit.cli import clusters, flags, mxnet
from labkit.config.deployment import Deployment
from labkit.config.from_text import pairs
from labkit.config.groups import FailureSettings, ModelSettings
from labkit.config.settings import Config
from labkit.config.transformers import PRESETS
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.registry import STORES, traits_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument(
        *flags.spellings("log_every"),
        type=int,
        default=20,
        metavar="N",
        help="where there is no progress bar, print a line after every so many steps (default: 20)",
    )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="also write the timeline to this file, which Perfetto can open",
    )


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    """Those that `to_settings` reads."""
    sections = flags.add_flags(parser)
    model = sections[ModelSettings.title]
    where = sections[Deployment.title]
    model.add_argument(
        "--profile",
        action="store_true",
        help="use only the model's sizes, with no real gradients. A name such as llama3-8b implies this",
    )
    model.add_argument(
        "--samples-per-second", type=float, metavar="X", help="the speed of one worker alone, for --profile"
    )
    model.add_argument(
        "--seq-len", type=int, metavar="N", help="the tokens in a sample, for the --profile of a transformer"
    )
    where.add_argument(
        "--straggler",
        "--stragglers",
        type=pairs,
        action="append",
        metavar="SPEC",
        help="slow a rank on purpose, as in rank=0,phase=data,delay=0.02. You may repeat this flag",
    )
    sections[FailureSettings.title].add_argument(
        "--fault",
        "--faults",
        type=pairs,
        action="append",
        metavar="SPEC",
        help="cause a failure on purpose, as in rank=1,step=20,kind=kill. You may repeat this flag",
    )
    where.add_argument(
        "--virtual",
        type=pairs,
        nargs="?",
        const={},
        metavar="SPEC",
        help="run on a virtual cluster. Give its arguments as in network=10gbe,gpu=v100, or as JSON",
    )
    clusters.add_arguments(parser)
    mxnet.add_arguments(parser)


def to_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments for `launch`."""
    from labkit import Profile, VirtualCluster

    settings = flags.given_settings(arguments)
    if "kvstore" in settings:
        check_choice("kvstore", settings["kvstore"], [*STORES, *mxnet.STORES])
    per_machine = mxnet.translate(arguments, settings)
    if arguments.straggler:
        settings["stragglers"] = arguments.straggler
    if arguments.fault:
        settings["faults"] = arguments.fault
    if arguments.virtual is not None:
        of_hosts = {"gpus_per_host": per_machine} if per_machine else {}
        settings["cluster"] = VirtualCluster(**of_hosts | arguments.virtual)
        if arguments.device is None:
            settings.pop("device", None)  # --gpus has been taken to mean virtual ones
    of_profile = {"samples_per_second": arguments.samples_per_second, "seq_len": arguments.seq_len}
    if arguments.profile or settings.get("model") in PRESETS:
        settings["model"] = Profile(settings.get("model", "resnet50"), **of_profile)
    elif arguments.samples_per_second is not None:
        raise ConfigError("--samples-per-second sets the speed of a --profile, which is missing.")
    elif arguments.seq_len is not None:
        raise ConfigError("--seq-len sets the length of a transformer's --profile, which is missing.")
    return settings


def main(arguments: argparse.Namespace) -> int:
    if arguments.log_every < 1:
        raise ConfigError(f"--log-every {arguments.log_every} is not valid: it counts steps, from 1 up.")
    settings = to_settings(arguments)
    if arguments.visible_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = arguments.visible_gpus
    with clusters.opened(arguments, processes_for(settings)) as cluster:
        return _train(arguments, {"cluster": cluster} | settings)


def processes_for(settings: dict[str, Any]) -> int:
    """How many Dask workers a launcher should start."""
    defaults = Config()
    workers = settings.get("workers", defaults.workers)
    has_servers = traits_of(settings.get("kvstore", defaults.kvstore)).has_servers
    if has_servers and settings.get("colocate") is False:
        return workers + settings.get("servers", 1)
    return workers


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
