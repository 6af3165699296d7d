"""The flags that say which real cluster to use, or how to start one."""

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from labkit.errors import ConfigError, DataError, RunError
from labkit.text import decode

_EXTRAS = {"ssh": "asyncssh", "slurm": "dask_jobqueue", "mpi": "dask_mpi"}
_NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
_QUEUE_TIMEOUT = 600  # seconds for Dask workers to arrive over SSH or from Slurm
_MPI_TIMEOUT = 120
_MPI_OTHERS = 2  # the scheduler and the client


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("a real cluster", "Without these, one is started on this machine.")
    group.add_argument(
        "--cluster", metavar="ADDRESS", help="the address of a Dask scheduler that is already running"
    )
    group.add_argument(
        "--launcher",
        choices=["local", *_EXTRAS],
        default="local",
        help="how to start a cluster for this command (default: local)",
    )
    group.add_argument(
        "-H",
        "--hostfile",
        type=Path,
        metavar="FILE",
        help="a file with one host on each line, for the ssh launcher",
    )
    group.add_argument(
        "--interface",
        metavar="NAME",
        help="the network interface that a launched cluster is to use, such as ib0",
    )


def read_hosts(path: Path) -> list[str]:
    """The first word of each line. Comments, and MPI's `slots=`, are passed over."""
    try:
        text = decode(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error}.") from None
    if "\0" in text:
        raise DataError(f"{path} is not text.")
    lines = [line.partition("#")[0].split() for line in text.splitlines()]
    hosts = [words[0] for words in lines if words]
    if not hosts:
        raise DataError(f"{path} lists no host.")
    return hosts


@contextmanager
def opened(arguments: argparse.Namespace, processes: int | None) -> Iterator[Any]:
    """What to pass as `cluster=`. One that is launched here has this many Dask workers, and ends here too."""
    launcher = arguments.launcher
    if launcher != "local" and (arguments.cluster or getattr(arguments, "virtual", None) is not None):
        raise ConfigError(
            "--launcher starts a cluster, so it cannot be combined with --cluster or --virtual."
        )
    if arguments.cluster and getattr(arguments, "virtual", None) is not None:
        raise ConfigError("--virtual cannot be combined with --cluster.")
    if (launcher == "ssh") != bool(arguments.hostfile):
        raise ConfigError("--launcher ssh and -H go together.")
    if launcher == "local":
        if arguments.interface:
            raise ConfigError(
                "--interface is for --launcher. On a running cluster, give it to `dask worker`."
            )
        yield arguments.cluster
        return
    try:
        import_module(_EXTRAS[launcher])
    except ImportError:
        raise ConfigError(
            f'--launcher {launcher} needs an extra: in the checkout, pip install ".[{launcher}]"'
        ) from None
    start = {"ssh": _over_ssh, "slurm": _under_slurm, "mpi": _under_mpi}[launcher]
    try:
        cluster = start(arguments, processes)
    except (ConfigError, DataError):
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise RunError(f"The {launcher} cluster did not start: {error.__cause__ or error}") from error
    with cluster:
        if processes is None and launcher != "mpi":
            cluster.wait_for_workers(len(cluster.worker_spec), timeout=_QUEUE_TIMEOUT)
        yield cluster


def _over_ssh(arguments: argparse.Namespace, processes: int | None) -> Any:
    """The first host also runs the scheduler. Keys, users and ports come from ~/.ssh/config."""
    from distributed import SSHCluster

    hosts = read_hosts(arguments.hostfile)
    if (getattr(arguments, "machines", None) or 0) > len(hosts):
        raise ConfigError(
            f"-n {arguments.machines} needs as many hosts, and {arguments.hostfile} has {len(hosts)}."
        )
    worker_hosts = itertools.islice(itertools.cycle(hosts), processes or len(hosts))
    network = {"interface": arguments.interface} if arguments.interface else {}
    return SSHCluster(
        [hosts[0], *worker_hosts],
        remote_python=sys.executable,
        scheduler_options={"port": 0, **_NO_DASHBOARD, **network},
        worker_options={"nthreads": 1, "memory_limit": 0, **network},
    )


def _under_slurm(arguments: argparse.Namespace, processes: int | None) -> Any:
    """A job for each Dask worker. Partition, account and limits are Dask's `jobqueue.slurm` settings."""
    config = import_module("dask.config")
    cluster = import_module("dask_jobqueue").SLURMCluster(
        processes=1,
        cores=config.get("jobqueue.slurm.cores") or 1,
        memory=config.get("jobqueue.slurm.memory") or "4 GB",
        interface=arguments.interface,
        scheduler_options=dict(_NO_DASHBOARD),
    )
    cluster.scale(jobs=processes or 2)
    return cluster


def _under_mpi(arguments: argparse.Namespace, processes: int | None) -> Any:
    """MPI ranks 0 and 1 become the scheduler and this client. The rest are Dask workers to the end."""
    from distributed import Client

    size = import_module("mpi4py.MPI").COMM_WORLD.size
    if size <= _MPI_OTHERS:
        raise ConfigError("--launcher mpi needs mpiexec -n with 2 more processes than there are workers.")
    import_module("dask_mpi").initialize(interface=arguments.interface, **_NO_DASHBOARD)
    client = Client(set_as_default=False)
    client.wait_for_workers(size - _MPI_OTHERS, timeout=_MPI_TIMEOUT)
    return client
