"""Each way of starting a cluster, against the real thing on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import ROOT, distance, until
from hosts import end, free_port

import labkit
from labkit import cli
from labkit.cli.clusters import read_hosts

TRAIN = [sys.executable, "-m", "labkit", "train", "--steps", "10", "--name", "launched"]
ROOT_ON_LINUX = sys.platform == "linux" and os.geteuid() == 0
SAME_OVER_SSH = ("OPENBLAS_", "PYTHONPATH")
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent)


def needs_root_and(*programs):
    is_ready = ROOT_ON_LINUX and all(map(shutil.which, programs))
    return pytest.mark.skipif(not is_ready, reason=f"needs Linux, root and {', '.join(programs)}")


def trained(command, folder, **environment):
    environment = os.environ | {"LABKIT_RUNS": str(folder)} | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stdout + done.stderr
    return labkit.load(folder / "launched")


@pytest.fixture
def daemon():
    with ExitStack() as stack:
        yield lambda *command, **options: stack.callback(end, subprocess.Popen(command, **options))


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@needs_root_and("sshd", "ssh-keygen")
def test_ssh_from_a_hosts_file(tmp_path, daemon):
    (ssh := tmp_path / ".ssh").mkdir()
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", ssh / "key"], check=True)
    port = free_port()
    (ssh / "config").write_text(
        f"Host node*\n HostName 127.0.0.1\n Port {port}\n IdentityFile {ssh / 'key'}\n"
    )
    (ssh / "known_hosts").write_text(f"[127.0.0.1]:{port} {(ssh / 'key.pub').read_text()}")
    Path("/run/sshd").mkdir(exist_ok=True)
    options = [
        f"AuthorizedKeysFile={ssh / 'key.pub'}",
        "StrictModes=no",
        "ListenAddress=127.0.0.1",
        "PidFile=none",
    ]
    # A login drops these, and the ranks would then differ from the local ones in their code or last bits.
    kept = [f'"{name}={value}"' for name, value in os.environ.items() if name.startswith(SAME_OVER_SSH)]
    if kept:
        options.append(f"SetEnv={' '.join(kept)}")
    daemon(
        shutil.which("sshd"),
        "-D",
        "-f",
        os.devnull,
        "-h",
        ssh / "key",
        "-p",
        str(port),
        *(f"-o{each}" for each in options),
    )
    until(lambda: listening(port))
    (tmp_path / "hosts").write_text("node1\nnode2\n")
    run = trained(
        [*TRAIN, "-n", "2", "-H", "hosts", "--launcher", "ssh", "--interface", "lo"],
        tmp_path,
        HOME=str(tmp_path),
    )
    assert distance(run, labkit.train(steps=10)) == 0


@needs_root_and("munged", "slurmctld", "slurmd", "sbatch")
def test_slurm(tmp_path, daemon):
    host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
    (key := tmp_path / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    files = [f"--{name}-file={tmp_path / name}" for name in ("pid", "log", "seed")]
    daemon("munged", "--foreground", "--force", f"--key-file={key}", f"--socket={tmp_path / 'munge'}", *files)
    until((tmp_path / "munge").exists)
    (tmp_path / "slurm.conf").write_text(f"""
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={getpass.getuser()}
AuthInfo=socket={tmp_path / "munge"}
StateSaveLocation={tmp_path}/state
SlurmdSpoolDir={tmp_path}/spool
SlurmctldPidFile={tmp_path}/slurmctld.pid
SlurmdPidFile={tmp_path}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=32000
PartitionName=all Nodes=ALL Default=YES
""")
    environment = os.environ | {"SLURM_CONF": str(tmp_path / "slurm.conf")}
    for program in "slurmctld", "slurmd":
        daemon(program, "-D", env=environment)

    def says(*command):
        return subprocess.run(command, env=environment, capture_output=True, text=True).stdout

    until(lambda: "idle" in says("sinfo"))
    run = trained(
        [*TRAIN, "--launcher", "slurm", "--interface", "lo"],
        tmp_path,
        SLURM_CONF=environment["SLURM_CONF"],
        DASK_CONFIG=str(ROOT / "env" / "slurm.yaml"),
    )
    assert distance(run, labkit.train(steps=10)) == 0
    until(lambda: says("squeue", "--noheader") == "")


@pytest.mark.skipif(sys.platform != "linux" or MPIEXEC is None, reason="needs Linux and mpiexec")
def test_mpi_makes_the_sums(tmp_path):
    options = [
        "--launcher",
        "mpi",
        "--interface",
        "lo",
        "--kv-store",
        "dist_sync_mpi",
        "--workers",
        "3",
        "--bucket-mb",
        "0",
    ]
    run = trained([MPIEXEC, "-n", "5", *TRAIN, *options], tmp_path)
    assert "+mpi" in repr(run)
    assert distance(run, labkit.train(steps=10, workers=3)) < 1e-5


def test_doctor_on_the_local_cluster(capsys):
    assert cli.main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(words in report for words in (f"labkit {labkit.__version__}", "devices cpu", "Gbit/s"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_hosts_file_as_people_write_it(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("# café\r\n a slots=4\r\n\r\nb # slow\r\n".encode(encoding))
    assert read_hosts(tmp_path / "hosts") == ["a", "b"]


def test_a_binary_hosts_file_is_refused(tmp_path):
    (tmp_path / "hosts").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    with pytest.raises(labkit.DataError, match="hosts is not text"):
        read_hosts(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--launcher ssh", "--launcher ssh and -H go together"),
        ("--launcher ssh -H missing", "missing cannot be read"),
        ("--launcher slurm --virtual", "cannot be combined"),
        ("--interface ib0", "give it to `dask worker`"),
        ("--transport mpi", "dask-mpi"),
    ],
)
def test_flags_that_do_not_go_together(capsys, line, message):
    assert cli.main(["train", *line.split()]) == 2
    assert message in capsys.readouterr().err
