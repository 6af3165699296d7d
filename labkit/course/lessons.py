"""What the course's notebooks need: runs with a hidden cause, and tests that wait for an answer."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.config.straggler import Straggler
from labkit.errors import ConfigError, RunError
from labkit.record.storage import new_run_folder
from labkit.runs.launch import start
from labkit.runs.profile import Profile
from labkit.runs.run import Run, load

_Fault = tuple[list[Straggler], dict[str, Any], tuple[str, int | None]]
_WORKERS, _SERVERS = 6, 3
_CLUSTER = VirtualCluster(network="infiniband", server_bandwidth="100 GB/s", jitter=0.06)


def mystery(seed: int) -> Run:
    """A virtual run with one hidden fault, or none. All have the same settings, and only their times tell."""
    if not isinstance(seed, int) or isinstance(seed, bool) or seed < 0:
        raise ConfigError(f"mystery takes a whole number from 0 up; got {seed!r:.80}.")
    stragglers, hardware, _ = _fault(seed)
    model = Profile(megabytes=60, layers=6, samples_per_second=320)
    settings = {"model": model, "workers": _WORKERS, "servers": _SERVERS, "bucket_mb": 10, "steps": 30}
    settings |= {"seed": seed, "name": f"mystery-{seed}", "stragglers": stragglers}
    run = start(settings, _CLUSTER.replace(**hardware), saved=False).wait()
    run._record.info.settings["stragglers"], run._record.info.cluster = [], {}
    return load(run.save(new_run_folder(run.name)))


def _fault(seed: int) -> _Fault:
    """What to plant, and the bottleneck and rank that it makes."""
    draw = random.Random(f"mystery {seed}")
    rank, server, delay = draw.randrange(_WORKERS), draw.randrange(_SERVERS), draw.uniform(0.05, 0.12)
    phase: Any = draw.choice(["data", "forward", "backward", "copy"])
    starved = [Straggler(rank=each, phase="data", delay=delay) for each in range(_WORKERS)]
    faults: list[_Fault] = [
        ([Straggler(rank=rank, phase=phase, delay=delay)], {}, ("straggler", rank)),
        ([], {"slow_hosts": {rank: 1 + 10 * delay}}, ("straggler", rank)),
        ([Straggler(rank=server, phase="update", delay=delay + 0.06)], {}, ("server", server)),
        (starved, {}, ("input", None)),
        ([], {"bandwidth": f"{60 / delay:.0f} MB/s"}, ("communication", None)),
        ([], {}, ("compute", None)),
    ]
    return draw.choice(faults)


@contextmanager
def exercise() -> Iterator[None]:
    """Put an exercise's tests inside. While it is unanswered, they do not stop the notebook.

    They then write to stderr, for which nbgrader gives no marks. A wrong answer raises as usual.
    """
    try:
        yield
    except (NotImplementedError, RunError, AssertionError) as error:
        if (
            "NotImplementedError" not in f"{type(error).__name__} {error}"
        ):  # it may have been raised on a rank
            raise
        print("Not answered yet: fill in the cell above, run it, and run this one again.", file=sys.stderr)
    else:
        print("Right.")
