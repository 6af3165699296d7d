"""What both runtimes promise the driver, and which frames they show the user."""

import numpy as np
import pytest

import labkit
from labkit.config.deployment import Deployment
from labkit.record.record import Record, RunInfo
from labkit.runs.runtimes import runtime_for
from labkit.runtime import events
from labkit.runtime.job import Job, pack_program


def job_of(worker):
    return Job(Deployment(workers=2, device="cpu"), pack_program(worker, print))


def follow(execution, seen):
    while not (seen and isinstance(seen[-1], events.Finished)):
        seen += execution.poll()


def logged(seen):
    record = Record(RunInfo("test", {"workers": 2}))
    for event in seen:
        if isinstance(event, events.Recorded):
            record.add(event.batch)
    return sorted(record.frame("metrics")["value"])


def test_one_job_can_be_started_again_and_each_attempt_gets_only_its_own_changes(runtime):
    def worker(comm, data):
        comm.log("rank", comm.rank)
        while not (changes := comm.control()):
            with comm.work("wait", 0.01):
                pass
        return changes

    chosen, job = runtime_for(runtime.get("cluster")), job_of(worker)
    for attempt in range(2):
        execution, seen = chosen.start(job), []
        execution.send({"attempt": attempt})
        try:
            follow(execution, seen)
        finally:
            execution.stop()
        kinds = [type(event) for event in seen]
        assert kinds.index(events.Placed) < kinds.index(events.Connected) < kinds.index(events.Started)
        assert seen[-1].results == [[{"attempt": attempt}]] * 2
        assert logged(seen) == [0, 1]


def test_the_rows_before_a_failure_are_not_lost(runtime):
    def worker(comm, data):
        if comm.rank == 1:
            comm.log("last", 7)
            raise ArithmeticError

    execution, seen = runtime_for(runtime.get("cluster")).start(job_of(worker)), []
    with pytest.raises(labkit.RunError, match="Rank 1 failed with ArithmeticError"):
        follow(execution, seen)
    assert logged(seen + execution.stop()) == [7]


def test_a_lanes_traceback_has_no_frame_of_the_runtime_or_the_transport(runtime):
    def main(comm):
        comm.spawn(lambda: 1 / 0).wait()

    with pytest.raises(labkit.RunError, match="ZeroDivisionError") as caught:
        labkit.spmd(main, **runtime)
    functions = [line.split()[-1] for line in caught.value.traceback.splitlines() if "File" in line]
    assert functions == ["on_lane", "<lambda>"]


def test_a_lanes_deadlock_is_shown_at_the_users_line(runtime):
    def main(comm):
        def listen():
            comm.recv(np.empty(1), 1)

        if comm.rank == 0:
            comm.spawn(listen).wait()

    with pytest.raises(labkit.RunError, match=r"rank 0 waits for a message from rank 1, in listen at line"):
        labkit.spmd(main, **runtime)


def test_capacity_is_none_for_a_cluster_that_grows():
    assert runtime_for(None).capacity() is None
    assert runtime_for(labkit.VirtualCluster()).capacity() is None
    assert runtime_for(labkit.VirtualCluster(hosts=3, gpus_per_host=2)).capacity() == 6
