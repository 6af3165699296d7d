"""Report a cluster's versions and devices, and the bandwidth between its Dask workers."""

import argparse

from labkit.cli import clusters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    clusters.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from labkit.tools.doctor import examine

    healthy = True
    with clusters.opened(arguments, processes=None) as cluster:
        for good, line in examine(cluster):
            print("ok   " if good else "FAIL ", line, flush=True)
            healthy &= good
    return 0 if healthy else 1
