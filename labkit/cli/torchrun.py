"""Run a torch.distributed script as torchrun would, and say what limits its speed."""

import argparse
import os
import sys
from typing import Any

from labkit.cli import clusters
from labkit.config.from_text import pairs
from labkit.errors import ConfigError

# Dask places the ranks and they meet by themselves, so these of torchrun's flags are taken and not needed.
_NOT_NEEDED = ("master-addr", "rdzv-backend", "rdzv-endpoint", "rdzv-conf", "monitor-interval", "local-addr")
_SETTINGS = ("module", "backend", "algorithm", "transport", "timeout", "restarts", "stragglers", "name")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    theirs = parser.add_argument_group("as in torchrun")
    theirs.add_argument(
        *_spellings("nproc-per-node"),
        default="1",
        metavar="N",
        help="how many workers each machine has (default: 1). "
        "With cpu, gpu or auto, labkit counts this machine's cores or GPUs",
    )
    theirs.add_argument(
        "--nnodes",
        default="1",
        metavar="N",
        help="how many machines there are, which multiplies the number of workers (default: 1)",
    )
    theirs.add_argument(
        *_spellings("max-restarts"),
        "--restarts",
        dest="restarts",
        type=int,
        metavar="N",
        help="how often all ranks may start again after a failure (default: 0)",
    )
    theirs.add_argument(
        *_spellings("master-port"),
        type=int,
        metavar="PORT",
        help="the port on which the ranks meet (default: a free one)",
    )
    theirs.add_argument(
        *_spellings("rdzv-id"),
        metavar="TEXT",
        help="the value of the script's environment variable TORCHELASTIC_RUN_ID",
    )
    theirs.add_argument(
        "-m",
        "--module",
        action="store_true",
        help="take the script's name as that of a module, and not of a file",
    )
    theirs.add_argument("--standalone", action="store_true", help=argparse.SUPPRESS)
    theirs.add_argument(*_spellings("node-rank"), type=int, default=0, help=argparse.SUPPRESS)
    for name in _NOT_NEEDED:
        theirs.add_argument(*_spellings(name), help=argparse.SUPPRESS)

    parser.add_argument(
        "--backend",
        choices=["labkit"],
        help="have labkit carry the script's tensors, in place of the backend that the script names",
    )
    parser.add_argument(
        "--algorithm", metavar="TEXT", help="the allreduce algorithm of labkit's backend, such as ring"
    )
    parser.add_argument(
        "--transport", metavar="TEXT", help="what carries the bytes in labkit's backend: auto, shm or tcp"
    )
    parser.add_argument(
        "--timeout",
        type=float,
        metavar="X",
        help="how many seconds a rank may wait for another (default: 1800)",
    )
    parser.add_argument("--name", metavar="TEXT", help="the name of the run, and of its folder")
    parser.add_argument(
        "--straggler",
        dest="stragglers",
        type=pairs,
        action="append",
        metavar="SPEC",
        help="slow a rank on purpose, as in rank=0,phase=data,delay=0.02. You may repeat this flag",
    )
    clusters.add_arguments(parser)
    parser.add_argument("script", help="the Python file to run")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="the arguments to hand to the script")


def main(arguments: argparse.Namespace) -> int:
    from labkit.analysis.summary import headline
    from labkit.runs.torchrun import torchrun

    settings = to_settings(arguments)
    with clusters.opened(arguments, settings["workers"]) as cluster:
        run = torchrun(arguments.script, *arguments.args, cluster=cluster, **settings)
        try:
            run.wait()
        finally:  # on the standard error, so that the standard output is the script's alone
            verdict = [run.diagnose()] if run._record.count("steps") else run.notes
            print(headline(run._record), *verdict, f"saved in {run.path}", sep="\n", file=sys.stderr)
    return 0


def to_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.node_rank:
        raise ConfigError("--node-rank is not for labkit torchrun. Run it once, and it starts every node.")
    nodes = _nodes(arguments.nnodes)
    if nodes > 1 and not (arguments.cluster or arguments.launcher != "local"):
        raise ConfigError(f"--nnodes {nodes} needs other machines: give --cluster or --launcher.")
    variables = {"MASTER_PORT": arguments.master_port, "TORCHELASTIC_RUN_ID": arguments.rdzv_id}
    given = {name: getattr(arguments, name) for name in _SETTINGS}
    return {
        "workers": nodes * _per_node(arguments.nproc_per_node),
        "env": {name: value for name, value in variables.items() if value},
        **{name: value for name, value in given.items() if value is not None},
    }


def _spellings(name: str) -> list[str]:
    return [f"--{name}", f"--{name.replace('-', '_')}"]


def _nodes(text: str) -> int:
    fewest, _, most = text.partition(":")
    if not fewest.isdecimal() or most not in ("", fewest):
        raise ConfigError(f"--nnodes {text} is not valid: give one whole number, as a script keeps its size.")
    return int(fewest)


def _per_node(text: str) -> int:
    """Cores and GPUs are counted on this machine."""
    if text.isdecimal():
        return int(text)
    if text not in ("cpu", "gpu", "auto"):
        raise ConfigError(f"--nproc-per-node {text} is not valid: give a whole number, cpu, gpu or auto.")
    gpus = 0
    if text != "cpu":
        from labkit.pytorch.tensors import count_gpus

        gpus = count_gpus()
    if text == "gpu" and not gpus:
        raise ConfigError("--nproc-per-node gpu: PyTorch finds no GPU on this machine.")
    return gpus or os.cpu_count() or 1
