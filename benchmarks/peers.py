"""labkit beside gloo, MPICH, DDP and MXNet, in turns. docs/benchmarks.md gives the method. It needs Linux.

    python3 env/run.py pip install -c env/constraints.txt -e ".[test]"
    python3 env/run.py python benchmarks/peers.py [--rounds 5] [--only WORD]

MXNet gets an environment of its own. Fashion-MNIST's IDX files are in $FASHION_MNIST, or where Debian's
dataset-fashion-mnist puts them. The shaped link needs root.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))
from hosts import can_make_hosts, end, free_port  # noqa: E402

KiB, MiB = 1 << 10, 1 << 20
LARGE = [16 * MiB, 128 * MiB]
SUMS = {"work": "allreduce", "arrays": "comm.empty", "workers": 2, "sizes": [MiB, *LARGE]}
PUSHPULL = SUMS | {"work": "pushpull", "arrays": "ordinary", "sizes": LARGE}
MLP = {"work": "mlp", "workers": 2}
# What it is, the job, the peer, and the target for the peer's time over labkit's.
CONTESTS = [
    ("allreduce, 2 workers", SUMS, "gloo", 4),
    ("allreduce, 4 workers", SUMS | {"workers": 4}, "gloo", 4),
    ("allreduce, 2 workers", SUMS | {"sizes": LARGE}, "MPICH", 1.5),
    ("allreduce, 4 workers", SUMS | {"sizes": LARGE, "workers": 4}, "MPICH", 1.5),
    ("allreduce, ordinary arrays", SUMS | {"sizes": LARGE, "arrays": "ordinary"}, "gloo", 1.5),
    ("allreduce, small", SUMS | {"sizes": [4 * KiB], "arrays": "ordinary"}, "gloo", 3),
    ("allreduce over TCP", SUMS | {"transport": "tcp"}, "gloo", 1),
    ("pushpull", PUSHPULL, "MXNet", 4),
    ("pushpull over TCP", PUSHPULL | {"transport": "tcp"}, "MXNet", 2),
    ("MLP step, allreduce", MLP | {"kvstore": "allreduce"}, "DDP", 1.3),
    ("MLP step, dist_sync", MLP | {"kvstore": "dist_sync"}, "MXNet", 2),
    ("MLP step, dist_async", MLP | {"kvstore": "dist_async"}, "MXNet", 2),
    ("PyTorch CNN step", MLP | {"work": "cnn", "kvstore": "allreduce"}, "DDP", 1),
    ("DistilGPT2 step", MLP | {"work": "language", "kvstore": "allreduce"}, "DDP", 1),
    ("ring at 1 Gbit/s", {"sizes": [64 * MiB]}, "the link", 0.9),
]
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# The settings of glibc that labkit gives its own Dask workers. Peers get them too, wherever they do no harm.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(128 * MiB), "MALLOC_MMAP_THRESHOLD_": str(32 * MiB)}


def mxnet_python():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "labkit-mxnet")
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-q", "mxnet==1.9.1", "numpy==1.23.5"], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def processes(who, job):
    """Each one's program, script and environment. The first reports."""
    port, workers = str(free_port()), job["workers"]
    if who in ("gloo", "DDP"):
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        ranks = [shared | {"RANK": str(rank), "WORLD_SIZE": str(workers)} for rank in range(workers)]
        return [([sys.executable], "with_torch.py", rank) for rank in ranks]
    if who == "MPICH":
        mpiexec = [Path(sys.executable).with_name("mpiexec"), "-n", str(workers), sys.executable]
        return [(mpiexec, "with_mpich.py", {})]
    if who == "MXNet":
        shared = {"DMLC_NUM_WORKER": str(workers), "DMLC_NUM_SERVER": "1", "DMLC_PS_ROOT_PORT": port}
        shared |= {"DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_NODE_HOST": "127.0.0.1", "DMLC_INTERFACE": "lo"}
        roles = [*["worker"] * workers, "server", "scheduler"]
        return [([mxnet_python()], "with_mxnet.py", shared | {"DMLC_ROLE": role}) for role in roles]
    return [([sys.executable], "with_labkit.py", {})]


def run(commands, job):
    """Fresh processes, so that nothing of one contestant is running during another's turn."""
    allocator = {} if job.get("work") == "pushpull" else ALLOCATOR  # they slow MXNet's by a third
    with ExitStack() as stack:
        scratch, started = stack.enter_context(tempfile.TemporaryDirectory()), []
        for number, (program, script, variables) in enumerate(commands):
            log = stack.enter_context(open(f"{scratch}/{number}.log", "w+"))
            environment = os.environ | ONE_THREAD | allocator | {"LABKIT_RUNS": scratch} | variables
            command = [*program, HERE / "contestants" / script, json.dumps(job)]
            started.append((subprocess.Popen(command, env=environment, stdout=log, stderr=log), log))
            stack.callback(end, started[-1][0])
        for process, log in started:
            if process.wait(timeout=600):
                sys.exit(Path(log.name).read_text())
        return json.loads(Path(started[0][1].name).read_text().partition("\nRESULT ")[2].splitlines()[0])


def turn(job, peer, labkit_first):
    """labkit's seconds and the peer's, for each size."""
    if peer == "the link":
        return run([([sys.executable], "on_a_slow_link.py", {})], job)
    order = ["labkit", peer] if labkit_first else [peer, "labkit"]
    seconds = {who: run(processes(who, job), job) for who in order}
    return zip(seconds["labkit"], seconds[peer], strict=True)


def main(rounds, only):
    print("| Work | Peer | labkit, ms | Peer, ms | Ratio (range) | Target |\n" + "| --- " * 6 + "|")
    for name, job, peer, target in CONTESTS:
        if only not in f"{name} {peer}" or (peer == "the link" and not can_make_hosts()):
            continue
        pairs = defaultdict(list)
        for number in range(rounds):
            for size, pair in zip(job.get("sizes", [0]), turn(job, peer, number % 2), strict=True):
                pairs[size].append(pair)
        for size, results in pairs.items():
            ours, theirs = (median(times) * 1e3 for times in zip(*results, strict=True))
            ratios = [peers / own for own, peers in results]
            work = name + (f", {size // MiB} MiB" if size >= MiB else f", {size // KiB} KiB" if size else "")
            ratio = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            verdict = f"{target}{'' if median(ratios) >= target else ', missed'}"
            print(f"| {work} | {peer} | {ours:.3g} | {theirs:.3g} | {ratio} | {verdict} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="WORD", help="the contests whose work or peer has it")
    main(**vars(parser.parse_args()))
