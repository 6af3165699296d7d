"""Each fault must end in a clear error, leave nothing behind, and let the next run work."""

import os
import signal
import socket
import struct
import subprocess
import time

import msgpack
import numpy as np
import psutil
import pytest
from helpers import ROOT, assert_clean, distance, is_alive, more_steps, process_of, python, until

import labkit
from labkit.comm.channel import context_of
from labkit.runtime.dask.embedded import embedded


def test_an_exception_on_one_rank_fails_the_run_and_names_it():
    class Faulty(labkit.Strategy):
        def exchange(self, comm, weights, grads, optimizer, state):
            if (comm.rank, optimizer.step) == (2, 5):
                raise ArithmeticError("on purpose")
            comm.allreduce(grads)

    run = labkit.launch(kvstore=Faulty(), workers=3, model="mlp-wide")
    until(lambda: run.status != "queued")
    with pytest.raises(labkit.RunError, match="Rank 2 failed with ArithmeticError: on purpose"):
        run.wait(10)
    saved = labkit.load(run.path)
    assert (saved.status, saved.error.rank, saved.steps.step.max()) == ("failed", 2, 4)
    assert_clean()


@pytest.mark.parametrize(
    ("kvstore", "role", "rank"),
    [("dist_sync", "worker", 1), ("dist_async", "server", 0), ("allreduce", "worker", 0)],
)
def test_a_dask_worker_killed_mid_step(kvstore, role, rank):
    run = labkit.launch(kvstore=kvstore, workers=3, model="mlp-wide", max_seconds=100)
    more_steps(run, 3)
    process_of(run, role, rank).kill()
    with pytest.raises(
        labkit.RunError, match=rf"^{'Rank' if role == 'worker' else 'Server'} {rank} was lost"
    ) as caught:
        run.wait(10)
    assert (caught.value.role, caught.value.rank, len(labkit.load(run.path).steps) > 0) == (role, rank, True)
    assert_clean()


def test_strangers_and_malformed_frames_are_dropped_while_the_run_goes_on():
    def main(comm):
        endpoint, hung_up = context_of(comm).endpoint, []
        target = endpoint.contacts[1]

        def frame(*fields, payload=b""):
            packed = msgpack.packb([0.0, *fields])
            return struct.pack("<IQ", len(packed), len(payload)) + packed + payload

        forged = frame(0, "", msgpack.packb(["", None]), "<f8", 1, payload=np.array([666.0]).tobytes())
        attempts = [
            (False, bytes(36) + forged),
            (False, b"GET / HTTP/1.1\r\n" * 9),
            (True, struct.pack("<IQ", 2**31, 0)),
            (True, frame(0, "", b"", "|O", 1, payload=bytes(8))),
            (True, frame(0, "", b"", "<f4", 2**60, payload=bytes(8))),
            (True, frame(2, 12345)),
            (True, frame("nonsense")),
        ]
        for knows_secret, content in attempts if comm.rank == 0 else ():
            with socket.create_connection((target.ip, target.port), 10) as connection:
                challenge = connection.recv(16)
                connection.sendall(
                    (endpoint.connections.listener.answer(1, challenge) if knows_secret else b"") + content
                )
                try:
                    hung_up.append(connection.recv(1) == b"")
                except ConnectionError:
                    hung_up.append(True)
        comm.send(x := np.array([float(comm.rank)]), 1 - comm.rank)
        comm.recv(x, 1 - comm.rank)
        return hung_up, x[0]

    assert labkit.spmd(main) == [([True] * 7, 1), ([], 0)]
    assert_clean()


SCRIPT = """
import labkit
run = labkit.launch(model="mlp-wide", max_seconds=100, name="orphan")
while not (run.path.exists() and list(run.path.glob("part-*")) and len(labkit.load(run.path).steps)):
    try:
        run.wait(0.2)
    except (TimeoutError, labkit.DataError):
        pass
print(run.path, flush=True)
run.wait()
"""


def test_killing_the_caller_leaves_no_process_and_a_run_that_opens(tmp_path):
    with python(SCRIPT, tmp_path) as caller:
        path = caller.stdout.readline().strip()
        family = psutil.Process(caller.pid).children(recursive=True)
        listening = [c for p in family for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert labkit.load(path).status == "running"
        caller.kill()
    assert len(family) >= 4
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    until(lambda: not any(map(is_alive, family)), 10)
    run = labkit.load(path)
    assert (run.status, len(run.steps) > 0) == ("failed", True)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGINT to send")
def test_interrupting_the_caller_stops_the_run_and_keeps_its_weights(tmp_path):
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + SCRIPT
    with python(script, tmp_path, stderr=subprocess.DEVNULL) as caller:
        path = caller.stdout.readline().strip()
        time.sleep(0.2)
        caller.send_signal(signal.SIGINT)
    assert (labkit.load(path).status, len(labkit.load(path).weights)) == ("stopped", 6)


WITHOUT_LINUX = """
import os
for name in ("memfd_create", "sched_getaffinity", "posix_fallocate"):
    vars(os).pop(name, None)

def without_proc(path, *args, opener=os.open, **options):
    return opener("/nowhere" if str(path).startswith("/proc/") else path, *args, **options)

os.open = without_proc
"""


def test_a_plain_script_with_its_own_module_trains_without_linux_facilities(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(WITHOUT_LINUX)
    (tmp_path / "schedule.py").write_text("def rate(epoch):\n    return 0.03\n")
    script = """
import labkit, schedule
run = labkit.train(model="mlp-wide", steps=5, lr=schedule.rate)
print(run, run.path, sep="\\n")
try:
    labkit.train(transport="shm")
except labkit.ConfigError as error:
    print(error)
print(labkit.launch(max_seconds=100).path)  # and left running
"""
    import_path = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
    with python(script, tmp_path, env=os.environ | {"PYTHONPATH": import_path}) as caller:
        summary, path, refusal, unfinished = caller.stdout.read().splitlines()
    assert caller.returncode == 0
    assert "finished" in summary
    assert "over tcp" in summary
    assert refusal == 'transport="shm" needs Linux, with /proc. Use "auto" or "tcp".'
    assert distance(labkit.load(path), labkit.train(model="mlp-wide", steps=5)) == 0
    assert labkit.load(unfinished).status == "stopped"


def test_two_runs_at_once_grow_the_embedded_cluster():
    first = labkit.launch(max_seconds=100, kvstore="allreduce", stragglers=[labkit.Straggler(delay=0.05)])
    more_steps(first, 1)
    second = labkit.train(steps=5)
    assert (first.status, second.status) == ("running", "finished")
    first.stop()
    first.wait()
    assert_clean()


@pytest.mark.parametrize(("role", "rank"), [("worker", 1), ("server", 0)])
@pytest.mark.parametrize("moment", ["start-up", "checkpoint"])
def test_a_rank_killed_at_an_awkward_moment(role, rank, moment):
    def sabotage(comm):
        """Have this process die at its part in the third checkpoint."""
        from labkit.kvstore.served import ServerStore
        from labkit.kvstore.server import Server

        owner, name = (ServerStore, "own_state") if role == "worker" else (Server, "_save_state")
        original = getattr(owner, name)

        def deadly(self, *args):
            if labkit.comm.work.current_lane().step >= 150:
                psutil.Process().kill()
            return original(self, *args)

        setattr(owner, name, deadly)

    slow = [labkit.Straggler(delay=0.01)]
    if moment == "start-up":
        run = labkit.launch(model=labkit.nn.mlp(hidden=(3000, 3000)), max_seconds=100)
        process_of(run, role, rank).kill()
    else:
        run = labkit.launch(checkpoint_every=60, steps=200, stragglers=slow)
        name = until(lambda: run._record.info.processes)[role][rank]
        embedded().client.run(sabotage, None, workers=[name])
        until(lambda: len(run.steps) >= 2 * 150 or run.error)
    with pytest.raises(labkit.RunError) as caught:
        run.wait(10)
    assert (caught.value.role, caught.value.rank) == (role, rank)
    if moment == "checkpoint":
        rest = labkit.train(resume=run.path, stragglers=None)
        assert (rest.steps.step.min(), distance(rest, labkit.train(steps=200))) == (120, 0)
    assert_clean()


@pytest.mark.skipif(os.name == "nt", reason="a suspended process keeps its sockets alive differently there")
@pytest.mark.parametrize(("role", "rank"), [("worker", 2), ("server", 0)])
def test_a_frozen_rank_is_named_and_not_those_that_wait_for_it(role, rank):
    run = labkit.launch(workers=3, timeout=2, max_seconds=100)
    more_steps(run)
    (process := process_of(run, role, rank)).suspend()
    try:
        with pytest.raises(labkit.RunError, match="has been silent") as caught:
            run.wait(2 + 5)
    finally:
        process.resume()
    assert (caught.value.role, caught.value.rank) == (role, rank)
    assert_clean()


def test_a_model_too_large_for_this_machine_is_refused():
    with pytest.raises(labkit.ConfigError, match="model is too large"):
        labkit.launch(model=labkit.nn.mlp(hidden=(10**6, 10**6)))
