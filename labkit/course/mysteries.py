"""Runs with a hidden fault, for students to diagnose."""

import random
from typing import Any, NamedTuple

from labkit.config.cluster import VirtualCluster
from labkit.config.straggler import Straggler
from labkit.errors import ConfigError
from labkit.record.folders import new_run_folder
from labkit.runs.launch import start
from labkit.runs.profile import Profile
from labkit.runs.run import Run, load

_WORKERS = 6
_SERVERS = 3
_MEGABYTES = 60  # of the model
_CLUSTER = VirtualCluster(network="infiniband", server_bandwidth="100 GB/s", jitter=0.06)


class _Answer(NamedTuple):
    bottleneck: str
    rank: int | None = None


class _Fault(NamedTuple):
    stragglers: list[Straggler]
    hardware: dict[str, Any]  # changes to the cluster
    answer: _Answer  # what a diagnosis should say


def mystery(seed: int) -> Run:
    """Return a virtual run with one hidden fault, or none, for a student to diagnose.

    Each `seed` gives another case. All cases have the same settings, so only their times show the fault.
    """
    if not isinstance(seed, int) or isinstance(seed, bool) or seed < 0:
        raise ConfigError(f"mystery takes a whole number from 0 up; got {seed!r:.80}.")
    fault = _fault(seed)
    settings = {
        "model": Profile(megabytes=_MEGABYTES, layers=6, samples_per_second=320),
        "workers": _WORKERS,
        "servers": _SERVERS,
        "bucket_mb": 10,
        "steps": 30,
        "seed": seed,
        "name": f"mystery-{seed}",
        "stragglers": fault.stragglers,
    }
    run = start(settings, _CLUSTER.replace(**fault.hardware), saved=False).wait()

    # Nothing that is saved may give the fault away.
    run._record.info.settings["stragglers"] = []
    run._record.info.cluster = {}
    return load(run.save(new_run_folder(run.name)))


def planted(seed: int) -> tuple[str, int | None]:
    """The bottleneck that this seed's mystery has, and its rank."""
    return _fault(seed).answer


def _fault(seed: int) -> _Fault:
    """What to plant for this seed. The order of the draws decides every seed's answer, so it must stay."""
    draw = random.Random(f"mystery {seed}")
    rank = draw.randrange(_WORKERS)
    server = draw.randrange(_SERVERS)
    delay = draw.uniform(0.05, 0.12)  # seconds a step
    phase: Any = draw.choice(["data", "forward", "backward", "copy"])

    slow_worker = [Straggler(rank=rank, phase=phase, delay=delay)]
    slow_host = {"slow_hosts": {rank: 1 + 10 * delay}}  # which adds as much to 0.1 s of computing
    slow_server = [Straggler(rank=server, phase="update", delay=delay + 0.06)]  # some hides behind backward
    slow_input = [Straggler(rank=each, phase="data", delay=delay) for each in range(_WORKERS)]
    slow_network = {"bandwidth": f"{_MEGABYTES / delay:.0f} MB/s"}
    faults = [
        _Fault(slow_worker, {}, _Answer("straggler", rank)),
        _Fault([], slow_host, _Answer("straggler", rank)),
        _Fault(slow_server, {}, _Answer("server", server)),
        _Fault(slow_input, {}, _Answer("input")),
        _Fault([], slow_network, _Answer("communication")),
        _Fault([], {}, _Answer("compute")),
    ]
    return draw.choice(faults)
