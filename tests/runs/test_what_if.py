import pytest
from helpers import DATA, DDP, VIRTUAL

import labkit
from labkit import Profile, Straggler

JOB = {"model": Profile(megabytes=100, layers=8, samples_per_second=160), "workers": 4, "steps": 16}


@pytest.fixture(scope="module")
def run():
    return labkit.load(labkit.train(**JOB, cluster=VIRTUAL).path)


@pytest.mark.parametrize(
    "changes",
    [{}, {"workers": 8}, {"servers": 4}, {"kvstore": "allreduce"}, {"compression": "fp16"}],
    ids=str,
)
def test_a_prediction_equals_the_rerun(run, changes):
    rerun = labkit.train(**JOB | changes, cluster=VIRTUAL)
    assert run.what_if(**changes).throughput == pytest.approx(rerun.throughput, rel=0.01)


def test_another_network(run):
    rerun = labkit.train(**JOB, cluster=VIRTUAL.replace(network="100gbe"))
    assert run.what_if(network="100gbe").throughput == pytest.approx(rerun.throughput, rel=0.01)


def test_fixes_are_ranked_and_can_be_tried(run):
    fixes = run.fixes()
    assert fixes.speedup.is_monotonic_decreasing
    rerun = labkit.train(**JOB, kvstore="allreduce", cluster=VIRTUAL).throughput
    assert fixes.set_index("fix").speedup["allreduce"] == pytest.approx(rerun / run.throughput, rel=0.01)
    assert run.what_if(**fixes.changes[0]).throughput == fixes.throughput[0]


def test_a_measured_run_is_replayed_with_its_straggler():
    model = Profile(megabytes=1, layers=2, samples_per_second=800)
    run = labkit.train(model=model, steps=20, stragglers=Straggler(rank=1, delay=0.04))
    replayed = run.what_if()
    assert (replayed.clock, replayed.diagnose().rank) == ("virtual", 1)
    assert run.fixes().fix[0] == "mend what is slow"


def test_a_slow_server_is_replayed_as_one():
    run = labkit.mystery(5)
    replayed = run.what_if()
    assert (replayed.diagnose().bottleneck, replayed.diagnose().rank) == ("server", 1)
    assert replayed.throughput == pytest.approx(run.throughput, rel=0.1)
    gains = run.fixes().set_index("fix").speedup
    assert gains["mend what is slow"] == pytest.approx(run.diagnose().speedup, rel=0.15)
    assert gains["mend what is slow"] > 1.5 * gains["a faster network"]


def test_a_lone_worker_has_no_link_to_blame_or_to_replay():
    run = labkit.train(workers=1, kvstore="allreduce", steps=100)
    assert "communication" not in str(run.diagnose())
    assert "on 10gbe" in repr(run.what_if(workers=2))


def test_a_trace_can_be_replayed_but_a_log_cannot():
    ddp = labkit.load(DDP)
    assert ddp.what_if().throughput == pytest.approx(ddp.throughput, rel=0.1)
    mended = ddp.what_if(stragglers=[]).throughput / ddp.throughput
    assert mended > 2
    assert mended == pytest.approx(ddp.diagnose().speedup, rel=0.15)
    with pytest.raises(labkit.ConfigError, match="times of a run's phases"):
        labkit.load(DATA / "vgg16-overlap-after.log").what_if(workers=4)
    with pytest.raises(labkit.ConfigError, match="sizes of a run's transfers"):
        labkit.load(DATA / "mxnet-dist-sync").what_if(workers=4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"netwrk": "1gbe"}, "netwrk"),
        ({"network": "wifi7"}, "wifi7"),
        ({"cluster": None}, "VirtualCluster"),
        ({"model": "mlp"}, "is a Profile"),
    ],
)
def test_bad_changes(run, changes, words):
    with pytest.raises(labkit.ConfigError, match=words):
        run.what_if(**changes)


def test_a_loaded_run_predicts_compression_as_the_run_itself_does():
    run = labkit.train(kvstore="allreduce", steps=4, cluster=labkit.VirtualCluster())
    live, loaded = (each.what_if(compression="topk") for each in (run, labkit.load(run.path)))
    assert loaded.throughput == live.throughput != run.throughput
