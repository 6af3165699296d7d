"""Print the virtual cluster that predicts a real one, from nccl-tests' output or by measuring."""

import argparse
from pathlib import Path

from labkit.cli import clusters
from labkit.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        nargs="?",
        type=Path,
        help="a file with the output of nccl-tests' all_reduce_perf. Without one, labkit measures a cluster",
    )
    add(
        "--workers",
        type=int,
        default=2,
        metavar="N",
        help="how many Dask workers --launcher is to start (default: 2)",
    )
    add(
        "--transport",
        default="auto",
        metavar="NAME",
        help="what carries the messages that are timed, such as shm or tcp (default: auto)",
    )
    clusters.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from labkit import calibrate

    if arguments.file is None:
        with clusters.opened(arguments, arguments.workers) as cluster:
            print(calibrate(cluster, transport=arguments.transport))
    elif arguments.cluster or arguments.launcher != "local":
        raise ConfigError("Give calibrate a file or a cluster, and not both.")
    else:
        print(calibrate(arguments.file, transport=arguments.transport))
    return 0
