"""Time a collective at a range of sizes, as nccl-tests does."""

import argparse
import re
from typing import Any

from labkit.cli import clusters
from labkit.cli.pictures import add_plot_flag, check_plot_file
from labkit.config.from_text import pairs
from labkit.errors import ConfigError

_UNITS = {"": 1, "K": 1024, "M": 1024**2, "G": 1024**3}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "collective",
        nargs="?",
        default="allreduce",
        help="what to time: allreduce (the default), reduce_scatter, allgather, broadcast or reduce",
    )
    add("--workers", type=int, default=2, metavar="N", help="how many workers take part (default: 2)")
    add(
        "-b",
        "--min-bytes",
        type=_bytes,
        default="1K",
        metavar="SIZE",
        help="the size of the smallest array, such as 8, 4K or 1M (default: 1K)",
    )
    add(
        "-e",
        "--max-bytes",
        type=_bytes,
        default="64M",
        metavar="SIZE",
        help="the size of the largest array (default: 64M)",
    )
    add(
        "-f",
        "--factor",
        type=int,
        default=4,
        metavar="N",
        help="how many times larger each array is than the one before (default: 4)",
    )
    add(
        "--algorithm",
        default="auto",
        metavar="NAMES",
        help="the allreduce algorithms to compare, such as auto,ring,tree (default: auto)",
    )
    add(
        "--transport",
        default="auto",
        metavar="NAME",
        help="what carries the bytes: auto (the default), shm, tcp, nccl or mpi",
    )
    add(
        "--device",
        default="auto",
        metavar="NAME",
        help="where the arrays are: auto (the default), cpu or gpu",
    )
    add_plot_flag(parser)
    add(
        "--virtual",
        type=pairs,
        nargs="?",
        const={},
        metavar="SPEC",
        help="compute the times on a virtual cluster with these arguments, such as network=10gbe",
    )
    clusters.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    from labkit import VirtualCluster, bench

    sizes = _sizes(arguments.min_bytes, arguments.max_bytes, arguments.factor)
    plot = arguments.plot
    check_plot_file(plot)
    virtual = arguments.virtual is not None
    with clusters.opened(arguments, arguments.workers) as cluster:
        table = bench(
            arguments.collective,
            sizes=sizes,
            algorithms=arguments.algorithm.split(","),
            cluster=VirtualCluster(**arguments.virtual) if virtual else cluster,
            workers=arguments.workers,
            transport=arguments.transport,
            device=arguments.device,
        )
    how = "virtual" if virtual else f"measured, over {table.attrs['transport']}"
    print(f"# {arguments.collective}, float32, {arguments.workers} workers ({how})")
    _print_table(table)
    if plot:
        table.plot().savefig(plot, dpi=150)
    return 1 if table["wrong"].sum() > 0 else 0


def _sizes(smallest: int, largest: int, factor: int) -> list[int]:
    if factor < 2 or smallest > largest:
        raise ConfigError("--factor should be 2 or more, and --min-bytes at most --max-bytes.")
    sizes = [smallest]
    while sizes[-1] * factor <= largest:
        sizes.append(sizes[-1] * factor)
    return sizes


def _print_table(table: Any) -> None:
    print(
        f"#{'size (B)':>12}{'algorithm':>18}{'time (us)':>13}{'algbw (GB/s)':>14}{'busbw (GB/s)':>14}  wrong"
    )
    for row in table.itertuples():
        speeds = f"{row.time * 1e6:13.1f}{row.algbw / 1e9:14.3f}{row.busbw / 1e9:14.3f}"
        wrong = f"{row.wrong:7.0f}".replace("nan", "n/a")
        print(f"{row.size:13}{row.algorithm:>18}{speeds}{wrong}")


def _bytes(text: str) -> int:
    """
    >>> _bytes("8"), _bytes("4k"), _bytes("1 MiB")
    (8, 4096, 1048576)
    """
    size = re.fullmatch(r"(?P<count>\d+) ?(?P<unit>[KMG]?)(?:i?B)?", text, re.IGNORECASE)
    if not size or int(size["count"]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 4K or 64M")
    return int(size["count"]) * _UNITS[size["unit"].upper()]
