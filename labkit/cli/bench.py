"""Time a collective at a range of sizes, as nccl-tests does."""

import argparse
import re
from pathlib import Path

from labkit.cli import clusters, values
from labkit.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("collective", nargs="?", default="allreduce", help="or reduce_scatter, allgather, broadcast, reduce")
    add("--workers", type=int, default=2, metavar="N")
    add("-b", "--min-bytes", type=_bytes, default="1K", metavar="SIZE", help="such as 8, 4K or 1M (1K)")
    add("-e", "--max-bytes", type=_bytes, default="64M", metavar="SIZE", help="(64M)")
    add("-f", "--factor", type=int, default=4, metavar="N", help="from one size to the next (4)")
    add("--algorithm", default="auto", metavar="NAMES", help="for allreduce, such as auto,ring,tree")
    add("--transport", default="auto", metavar="NAME")
    add("--device", default="auto", metavar="NAME")
    add("--plot", type=Path, metavar="FILE", help="also draw it, as PNG, SVG or PDF")
    add("--virtual", type=values.pairs, nargs="?", const={}, metavar="SPEC", help="such as network=10gbe")
    clusters.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from labkit import VirtualCluster, bench

    if arguments.factor < 2 or arguments.min_bytes > arguments.max_bytes:
        raise ConfigError("--factor should be 2 or more, and --min-bytes at most --max-bytes.")
    if arguments.plot and not (
        arguments.plot.suffix in (".png", ".svg", ".pdf") and arguments.plot.parent.is_dir()
    ):
        raise ConfigError("--plot should name a .png, .svg or .pdf file, in a folder that exists.")
    sizes = [arguments.min_bytes]
    while sizes[-1] * arguments.factor <= arguments.max_bytes:
        sizes.append(sizes[-1] * arguments.factor)
    settings = {name: getattr(arguments, name) for name in ("workers", "transport", "device")}
    with clusters.opened(arguments, arguments.workers) as cluster:
        cluster = cluster if arguments.virtual is None else VirtualCluster(**arguments.virtual)
        algorithms = arguments.algorithm.split(",")
        table = bench(arguments.collective, sizes=sizes, algorithms=algorithms, cluster=cluster, **settings)
    how = "virtual" if arguments.virtual is not None else f"measured, over {table.attrs['transport']}"
    print(f"# {arguments.collective}, float32, {arguments.workers} workers ({how})")
    print(
        f"#{'size (B)':>12}{'algorithm':>18}{'time (us)':>13}{'algbw (GB/s)':>14}{'busbw (GB/s)':>14}  wrong"
    )
    for algorithm, size, time, algbw, busbw, wrong in table.itertuples(index=False):
        errors = f"{wrong:7.0f}".replace("nan", "n/a")
        print(f"{size:13}{algorithm:>18}{time * 1e6:13.1f}{algbw / 1e9:14.3f}{busbw / 1e9:14.3f}{errors}")
    if arguments.plot:
        table.plot().savefig(arguments.plot, dpi=150)
    return int(table["wrong"].sum() > 0)


def _bytes(text: str) -> int:
    if not (found := re.fullmatch(r"(\d+) ?([KMG]?)(?:i?B)?", text, re.IGNORECASE)) or not int(found[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 4K or 64M")
    return int(found[1]) * 1024 ** " KMG".index(found[2].upper() or " ")
