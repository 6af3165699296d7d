import numpy as np
import pytest
from helpers import assert_clean, more_steps, until

import labkit
from labkit.data.sampler import Sampler
from labkit.data.sources import load_dataset


def steered(**settings):
    run = labkit.launch(workers=3, servers=2, max_seconds=100, bucket_mb=0, **settings)
    for number, change in enumerate([{"lr": 0.001}, {"batch_size": 16}], start=1):
        more_steps(run)
        run.set(**change)
        until(lambda number=number: len(run.changes) == number)
    more_steps(run)
    run.stop()
    assert run.wait().status == "stopped"
    return run


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce", "dist_device_sync", "local_sgd"])
def test_workers_in_step_change_and_stop_at_the_same_step(runtime, kvstore):
    run = steered(kvstore=kvstore, **runtime)
    steps, (rate_step, batch_step) = run.steps, run.changes.step
    assert run.changes[["setting", "value"]].values.tolist() == [["lr", 0.001], ["batch_size", 16]]
    assert (steps.lr == np.where(steps.step < rate_step, 0.03, 0.001)).all()
    assert steps.query("step < @batch_step").samples.max() == 32
    assert steps.query("step >= @batch_step").samples.max() == 16
    assert (steps.groupby("step").size() == 3).all(), (rate_step, batch_step)


def test_the_servers_use_a_new_rate_from_the_recorded_step():
    run = steered(momentum=0, lr=0.003)
    data, sampler, rate_step, batch_step = load_dataset("digits"), Sampler(1438, 0), *run.changes.step
    model = labkit.nn.mlp().build((8, 8), 10, np.empty, "float32", seed=0)
    for step in range(run.steps.step.max() + 1):
        share = sampler.take(96 if step < batch_step else 48, 0, 1)
        model.forward(data.train.batch(share.rows), lambda layer: None)
        model.backward(lambda layer: None, 1 / share.total)
        model.weights -= (0.003 if step < rate_step else 0.001) * model.grads
    for name, weights in model.named(model.weights).items():
        np.testing.assert_allclose(run.weights[name], weights, atol=1e-4)


@pytest.mark.parametrize("kvstore", ["dist_async", "dist_ssp"])
def test_async_workers_each_take_a_change(runtime, kvstore):
    run = steered(kvstore=kvstore, **runtime)
    last = run.steps.groupby("rank").tail(2)
    assert (set(last.lr), last.samples.max()) == ({0.001}, 16)
    assert run.weights


def test_a_time_limit_finishes_the_run(runtime):
    run = labkit.train(max_seconds=0.3, **runtime)
    assert run.status == "finished"
    assert run.steps.query("rank == 0").start.iloc[-3] < 0.3 <= run.epochs.time.iloc[-1]


def test_stop_becomes_an_abort_if_a_step_never_ends(monkeypatch):
    monkeypatch.setattr("labkit.runs.driver._GRACE", 3.0)
    run = labkit.launch(stragglers=[labkit.Straggler(delay=1000)])
    until(lambda: len(run.spans))
    run.stop()
    assert "stopped: cut off, with its weights from before step 0" in repr(run.wait(30))
    assert_clean()


def test_bad_changes_are_refused_and_the_run_goes_on():
    run = labkit.launch(max_seconds=100)
    for change, message in [
        ({"servers": 3}, "servers cannot change in a running job"),
        ({"lr": -1}, "lr=-1 is not valid"),
        ({"batch_size": 1000}, "exceeds the 1438 training samples"),
        ({"stragglers": [labkit.Straggler(rank=2, delay=1)]}, "there is no worker 2"),
    ]:
        with pytest.raises(labkit.ConfigError, match=message):
            run.set(**change)
    with pytest.raises(TimeoutError):
        run.wait(0.01)
    more_steps(run)
    run.stop()
    assert run.wait().changes.empty
    with pytest.raises(labkit.RunError, match="The run is stopped"):
        run.set(lr=0.1)
