"""Where the time of a run that fails goes. A step here is one second of computing, and little else."""

import math
import re

import pytest

import labkit
from labkit import Fault

pytestmark = pytest.mark.untimed

FAST = {
    "server_bandwidth": "30 GB/s",
    "bandwidth": "1000 TB/s",
    "memory_bandwidth": "1000 TB/s",
    "network": "infiniband",
    "gpu": "cpu",
}
JOB = {"model": labkit.Profile(megabytes=1000, samples_per_second=32), "kvstore": "zero", "workers": 2}


def interval_in(diagnosis):
    return int(re.search(r"checkpoint_every=(\d+)", diagnosis.sentence)[1])


def test_the_timeline_and_the_goodput_account_for_a_failure(tmp_path):
    cluster = labkit.VirtualCluster(**FAST, restart_time="20 s", storage_bandwidth="1 TB/s")
    fault = Fault(rank=1, step=17, kind="freeze")
    run = labkit.train(
        **JOB, steps=30, restarts=1, checkpoint_every=10, faults=fault, timeout=5, cluster=cluster
    )
    for each in run, labkit.load(run.path), labkit.load(run.save(tmp_path / "copy")):
        spans = each.spans.query("lane == 'recovery' and rank == 0")
        seconds = dict(zip(spans.phase, spans.end - spans.start, strict=True))
        assert seconds == pytest.approx({"repeated": 7, "detection": 5, "regrouping": 20}, abs=0.2)
        assert each.goodput == pytest.approx(30 / (30 + 7 + 5 + 20), abs=0.01)
        assert each.throughput == pytest.approx(64, rel=0.02)
        assert each.steps.query("rank == 0").step.tolist() == list(range(30))
        assert each.diagnose().bottleneck == "failures"
        assert each.diagnose().speedup == pytest.approx(62 / 30, rel=0.02)
    (timeline,) = (axes for axes in run.plot().axes if axes.get_title("left") == "Timeline")
    legend = timeline.get_legend()
    assert {"repeated", "detection", "regrouping"} <= {text.get_text() for text in legend.texts}


def test_a_run_with_no_failure_wastes_nothing():
    run = labkit.train(**JOB, steps=20, cluster=labkit.VirtualCluster(**FAST))
    assert (run.goodput, run.diagnose().bottleneck, len(run.failures)) == (1, "compute", 0)


def test_checkpoints_are_written_beside_training_until_they_come_too_fast():
    cluster = labkit.VirtualCluster(**FAST, storage_bandwidth="300 MB/s")  # rank 0 writes 1,500 MB, in 5 s
    crowded = labkit.train(**JOB, steps=30, checkpoint_every=1, cluster=cluster)
    assert crowded.goodput == pytest.approx(1 / 5, abs=0.03)
    assert crowded.diagnose().bottleneck == "checkpointing"

    spaced = labkit.train(**JOB, steps=40, checkpoint_every=interval_in(crowded.diagnose()), cluster=cluster)
    assert 0.98 < spaced.goodput < 1
    assert spaced.diagnose().bottleneck == "compute"


def test_failures_come_at_the_clusters_rate_and_the_interval_is_youngs():
    cluster = labkit.VirtualCluster(**FAST, mtbf="1 min", restart_time="0 s", storage_bandwidth="1 TB/s")
    job = JOB | {"max_seconds": 1800, "restarts": 1000, "cluster": cluster}
    run = labkit.train(**job, checkpoint_every=40)
    assert abs(len(run.failures) - 30) < 3 * math.sqrt(30)
    assert run.failures.equals(labkit.train(**job, checkpoint_every=40).failures)

    rows = run._record.frame("checkpoints")
    assert interval_in(run.diagnose()) == pytest.approx(math.sqrt(2 * rows.copying.max() * 60), abs=1.5)
    assert labkit.train(**job, checkpoint_every=interval_in(run.diagnose())).goodput > 0.9 > 0.8 > run.goodput
