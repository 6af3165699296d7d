"""The spellings of MXNet's example scripts, and what each means here."""

import argparse
import os
from typing import Any

from labkit.errors import ConfigError

# labkit's flag, and MXNet's other names for it.
FLAGS = {
    "--kvstore": ["--kv-store"],
    "--momentum": ["--mom"],
    "--epochs": ["--num-epochs"],
    "--servers": ["-s", "--num-servers"],
    "--dataset": ["--data-train"],
    "--validation": ["--data-val"],
    "--model": ["--network"],
    "--lr-epochs": ["--lr-step-epochs"],
    "--compression": ["--gc-type"],
    "--log-every": ["--disp-batches", "--disp-batch", "--log-interval"],
}

# MXNet's other names for stores, as settings.
STORES: dict[str, dict[str, str]] = {
    "dist_sync_device": {"kvstore": "dist_device_sync"},
    "dist_sync_mpi": {"kvstore": "allreduce", "transport": "mpi"},
    **{
        name: {"kvstore": "allreduce"}
        for name in ("local", "device", "nccl", "horovod", "dist_sync_allreduce")
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "as in MXNet's examples", "With -n or --gpus, --batch-size is per machine and not per worker."
    )
    parser.set_defaults(visible_gpus=None)
    group.add_argument("-n", "--num-workers", dest="machines", type=int, help="how many machines there are")
    group.add_argument(
        "--gpus", help="the GPUs to use on each machine, such as 0,1,2,3. Each gets one worker"
    )
    group.add_argument(
        "--num-layers",
        type=int,
        help="a number that completes the model's name, so that vgg and 16 make vgg16",
    )
    group.add_argument("--gc-threshold", type=float, help="the threshold of 2bit compression")


def translate(arguments: argparse.Namespace, settings: dict[str, Any]) -> int | None:
    """Rewrite `settings` in labkit's terms. Return the workers a machine, if MXNet's flags fix that."""
    settings |= STORES.get(settings.get("kvstore", ""), {})
    if arguments.num_layers is not None:
        if "model" not in settings:
            raise ConfigError("--num-layers completes the name given to --network, which is missing.")
        if settings["model"] in ("vgg", "resnet"):  # as in MXNet, other models ignore it
            settings["model"] += str(arguments.num_layers)
    if arguments.gc_threshold is not None and settings.get("compression") == "2bit":
        settings["compression"] = {"type": "2bit", "threshold": arguments.gc_threshold}
    if settings.get("top_k") == 0:  # MXNet's way to say that it is not wanted
        del settings["top_k"]
    if arguments.machines is None and not arguments.gpus:
        return None
    if "workers" in settings:
        raise ConfigError("--workers cannot be combined with -n or --gpus, which give the number of workers.")
    machines = 1 if arguments.machines is None else arguments.machines
    gpus = _gpu_numbers(arguments.gpus) if arguments.gpus else []
    if machines < 1:
        raise ConfigError(f"-n {machines} is not valid: it counts machines, from 1 up.")
    settings["workers"] = machines * max(len(gpus), 1)
    if "batch_size" in settings and "global_batch_size" not in settings:
        settings["global_batch_size"] = machines * settings.pop("batch_size") * settings.get("accumulate", 1)
    if len(gpus) > 1 and settings.get("kvstore", "dist_sync") == "dist_sync":
        settings["kvstore"] = "dist_device_sync"  # MXNet always sums within a machine before it pushes
    if gpus:
        settings.setdefault("device", "gpu")
        # The local cluster inherits the choice of GPUs.
        if arguments.virtual is None and "CUDA_VISIBLE_DEVICES" not in os.environ:
            arguments.visible_gpus = ",".join(map(str, gpus))
    return max(len(gpus), 1)


def _gpu_numbers(text: str) -> list[int]:
    numbers = [part.strip() for part in text.split(",")]
    if not all(number.isdecimal() for number in numbers) or len(set(numbers)) < len(numbers):
        raise ConfigError(f"--gpus={text} is not valid: it lists distinct numbers, such as 0,1,2,3.")
    return [int(number) for number in numbers]
