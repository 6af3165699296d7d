"""Real processes are killed and frozen under a run, which goes on."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import VIRTUAL, assert_clean, distance, more_steps, process_of, python, until
from hosts import Cluster

import labkit

pytestmark = pytest.mark.untimed
posix = pytest.mark.skipif(os.name != "posix", reason="it needs signals")

SLOW = labkit.Straggler(delay=0.01)


def go_on_and_compare(run, failures):
    """Stop it a little after its failures, and compare it with an unbroken run."""
    until(lambda: len(run.failures) == failures or run.error, 60)
    more_steps(run, 5)
    run.stop()
    steps = run.wait(30).steps
    whole = labkit.train(
        steps=steps.step.max() + 1, global_batch_size=run.config.global_batch_size, cluster=VIRTUAL
    )
    assert distance(run, whole) < 1e-4
    assert steps.groupby("step").samples.sum().equals(whole.steps.groupby("step").samples.sum())
    assert not steps.duplicated(["rank", "step"]).any()
    assert (steps.sort_values(["step"]).groupby("rank").start.diff().dropna() > 0).all()


def test_a_killed_worker_and_then_a_killed_server_are_replaced():
    run = labkit.launch(workers=3, restarts=2, epochs=1000, stragglers=SLOW, checkpoint_every=10)
    for number, (role, rank) in enumerate([("worker", 0), ("server", 0)]):
        until(lambda number=number: len(run.failures) == number)
        more_steps(run, 30)
        process_of(run, role, rank).kill()
    go_on_and_compare(run, failures=2)
    worker, server = run.failures.itertuples()
    assert (worker.role, worker.source, worker.step - worker.went_on_at <= 1) == ("worker", "memory", True)
    assert (server.role, server.source) == ("server", "checkpoint")
    assert_clean()


@posix
def test_on_a_cluster_of_three_a_spare_steps_in_and_then_the_run_shrinks():
    with Cluster() as cluster:
        for _ in range(3):
            cluster.add_worker()
        cluster.client.wait_for_workers(3, timeout=60)
        job = {"kvstore": "allreduce", "restarts": 2, "min_workers": 1, "timeout": 4, "epochs": 1000}
        run = labkit.launch(**job, cluster=cluster.address, stragglers=SLOW)
        more_steps(run)
        with pytest.raises(labkit.ConfigError, match="more than the 3 that the cluster has room for"):
            run.set(workers=4)
        rival = labkit.launch(workers=2, steps=1, cluster=cluster.address)
        until(lambda: "first in the queue" in repr(rival))

        process_of(run, "worker", 1, cluster.client).kill()
        until(lambda: len(run.failures))
        more_steps(run)
        assert rival.status == "queued"
        rival.stop()
        process_of(run, "worker", 0, cluster.client).suspend()
        go_on_and_compare(run, failures=2)
    assert run.failures.source.tolist() == ["memory", "memory"]
    assert run.steps.groupby("step").size().drop_duplicates().tolist() == [2, 1]


def test_each_kind_of_fault_strikes_once_on_real_processes():
    faults = [
        labkit.Fault(rank=1, step=5, kind="kill"),
        labkit.Fault(rank=0, step=10, kind="freeze"),
        labkit.Fault(rank=0, step=15, kind="raise", role="server"),
    ]
    run = labkit.train(steps=20, restarts=3, faults=faults, timeout=3)
    assert run.failures[["role", "step"]].values.tolist() == [["worker", 5], ["worker", 10], ["server", 15]]
    assert distance(run, labkit.train(steps=20)) == 0
    assert_clean()


@pytest.mark.parametrize(
    ("workers", "message", "restarts"), [(2, "again at step 6", 1), (1, "3 failures in a row", 2)]
)
def test_a_crash_that_repeats_does_not_use_up_the_restarts(workers, message, restarts):
    class Crashing(labkit.Strategy):
        def exchange(self, comm, weights, grads, optimizer, state):
            if (comm.rank, optimizer.step) == (workers - 1, 6):
                time.sleep(0.2)
                os._exit(1)
            comm.allreduce(grads)
            optimizer.update(weights, grads)

    with pytest.raises(labkit.RunError, match=rf"^Rank {workers - 1} was lost.*{message}") as caught:
        labkit.train(kvstore=Crashing(), workers=workers, restarts=50)
    assert len(caught.value.run.failures) == restarts


@posix
@pytest.mark.parametrize("where", [[], ["--virtual"]], ids=["dask", "virtual"])
def test_sigterm_to_every_process_saves_a_checkpoint_that_the_command_resumes(where, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_RUNS", str(tmp_path))
    train = [sys.executable, "-m", "labkit", "train"]
    command = [*train, *where, "--name", "job", "--epochs", "100000", "--lr", "0.0001"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as caller:
        next(line for line in caller.stdout if "Speed" in line)
        for process in [*psutil.Process(caller.pid).children(recursive=True), caller]:  # as Slurm does
            process.send_signal(signal.SIGTERM)
        caller.communicate(timeout=60)
    first = labkit.load(tmp_path / "job")
    assert (caller.returncode, first.status) == (143, "stopped")

    steps = first.steps.step.max() + 1
    resume = ["--resume", str(first.path), "--steps", str(steps + 5), "--name", "rest"]
    subprocess.run([*train, *resume], check=True, capture_output=True)
    rest = labkit.load(tmp_path / "rest")
    assert (rest.steps.step.min(), rest.clock) == (steps, first.clock)
    assert distance(rest, labkit.train(steps=steps + 5, lr=0.0001, cluster=VIRTUAL)) < 1e-6


@pytest.mark.parametrize("checkpoints", ["", "checkpoint_every=5"])
def test_a_run_whose_caller_was_killed_has_whole_weights(checkpoints, tmp_path):
    script = f"""
import labkit, time
run = labkit.launch(epochs=10**6, stragglers=labkit.Straggler(delay=0.01), {checkpoints})
while not [*run.path.glob("weights.*"), *run.path.glob("checkpoint-00002*")]:
    time.sleep(0.05)
print(run.path, flush=True)
run.wait()
"""
    with python(script, tmp_path) as caller:
        path = caller.stdout.readline().strip()
        caller.kill()
    run = labkit.load(path)
    step = run._record.info.weights_step
    assert (run.status, step > 0) == ("failed", True)
    assert distance(run, labkit.train(steps=step, cluster=VIRTUAL)) < 1e-5


@posix
def test_a_process_that_a_rank_starts_still_ends_on_sigterm(runtime):
    def start_and_end(comm):
        child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(30)"])
        child.terminate()
        return child.wait()

    assert labkit.spmd(start_and_end, workers=1, **runtime) == [-signal.SIGTERM]
