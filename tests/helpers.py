import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import labkit
from labkit.config.deployment import Deployment
from labkit.kvstore.server import leave, serve
from labkit.runtime.deadlock import deadlock
from labkit.runtime.job import Job, pack_program
from labkit.runtime.virtual.simulation import Simulation

ROOT = Path(__file__).parent.parent

# A simulator takes longer to start than most runs take, so a page's or a lesson's virtual runs share theirs.
KEEP_SIMULATORS = """\
from labkit.runtime.virtual.process import spare_processes as _spare
(_kept := _spare.kept()).__enter__()
"""
DATA = Path(__file__).parent / "data"
DDP = ROOT / "notebooks/samples/torch-ddp"
VIRTUAL = labkit.VirtualCluster()


def simulate(function, cluster=VIRTUAL, **deployment):
    """`spmd` on the virtual clock, in this process, for tests that need hundreds of runs."""

    def worker(comm, data):
        result = function(comm)
        leave(comm)
        return result

    job = Job(Deployment(**deployment), pack_program(worker, serve))
    simulation, stdout = Simulation(job, cluster), sys.stdout
    while simulation.advance():
        pass
    sys.stdout = stdout
    if simulation.failure:
        raise simulation.failure.error(job.deployment.workers)
    if simulation.stalls():
        raise deadlock(simulation.stalls(), set(simulation.results), job.deployment.workers)
    return [simulation.results[rank] for rank in range(job.deployment.workers)]


def until(condition, seconds=30):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return value


def more_steps(run, count=10):
    """Wait until every worker has taken this many more steps."""
    goal = len(run.steps) + count * run.config.workers
    until(lambda: run.status not in ("queued", "running") or len(run.steps) >= goal, 60)
    assert run.status == "running", run.error


def distance(first, second):
    """The largest difference between two runs' weights."""
    assert list(first.weights) == list(second.weights) != []
    return max(np.abs(first.weights[name].astype(float) - w).max() for name, w in second.weights.items())


def seconds_in(run, phase, role="worker"):
    spans = run.spans.query("phase == @phase and role == @role")
    return (spans.end - spans.start).groupby(spans["rank"]).sum()


def python(script, cwd, **options):
    """Start a script, as a user would."""
    (cwd / "script.py").write_text(script)
    return subprocess.Popen(
        [sys.executable, "script.py"], cwd=cwd, stdout=subprocess.PIPE, text=True, **options
    )


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def process_of(run, role, rank, client=None):
    """The process of the Dask worker that runs a rank."""
    import os

    from labkit.runtime.dask.embedded import embedded

    name = until(lambda: run._record.info.processes)[role][rank]
    return psutil.Process((client or embedded().client).run(os.getpid, workers=[name])[name])


def leftovers(client=None):
    """The threads, sockets, shared memory and reservations of runs that any Dask worker still holds."""
    from labkit.runtime.dask.embedded import embedded

    def look():
        import gc
        import threading

        import psutil

        from labkit.runtime.dask import handlers
        from labkit.transport.tcp import Listener, Sender

        found = [thread.name for thread in threading.enumerate() if thread.name.startswith("labkit-")]
        if found:  # listing all objects while a run is cleared up would itself keep them alive
            return found
        links = [x._socket for x in gc.get_objects() if type(x) in (Listener, Sender)]
        found += [link for link in links if link and link.fileno() >= 0]
        if psutil.LINUX:
            found += [area.path for area in psutil.Process().memory_maps() if "memfd:labkit" in area.path]
        found += [name for name, state in handlers._states.items() if state.run]
        return [str(item) for item in found]

    return [item for items in (client or embedded().client).run(look).values() for item in items]


def assert_clean(client=None):
    """Nothing of earlier runs is left, and the next one works."""
    deadline = time.monotonic() + 10
    while (found := leftovers(client)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert found == []
    assert labkit.train(steps=3, cluster=client).status == "finished"
