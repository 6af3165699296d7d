"""N synchronous workers are one worker with the whole batch; asynchronous ones are a serial replay."""

import numpy as np
import pytest
from helpers import VIRTUAL, distance

import labkit
from labkit.data.sampler import Sampler
from labkit.data.sources import load_dataset

pytestmark = pytest.mark.untimed

PAIRS = labkit.VirtualCluster(gpus_per_host=2)
# 3 and 4 do not divide 50, and the last batch is short. At this size no ReLU's input comes within 5e-6 of
# zero, where rounding alone would switch the unit on in one run and off in another.
EPOCH = {"epochs": 1, "global_batch_size": 50}


def fresh_model():
    return labkit.nn.mlp().build((8, 8), 10, np.empty, "float32", seed=0)


def gradient(model, batch, divisor):
    model.forward(batch, lambda layer: None)
    model.backward(lambda layer: None, 1 / divisor)
    return model.grads


@pytest.fixture(scope="module")
def alone():
    return labkit.train(workers=1, **EPOCH)


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce"])
@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_any_number_of_workers_equals_one(alone, kvstore, workers):
    run = labkit.train(kvstore=kvstore, workers=workers, servers=2, **EPOCH)
    assert distance(run, alone) < 1e-4
    assert run.steps.groupby("step").samples.sum().tolist() == [50] * 28 + [38]


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce", "zero", "dist_device_sync"])
def test_every_synchronous_store_equals_one_large_batch_on_both_runtimes(alone, kvstore):
    settings = {"kvstore": kvstore, "workers": 4, "bucket_mb": 0, **EPOCH}
    real, virtual = labkit.train(**settings), labkit.train(cluster=PAIRS, **settings)
    assert distance(real, alone) < 1e-5
    assert distance(real, virtual) < 1e-5
    assert (real.clock, virtual.clock) == ("measured", "virtual")


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": False, "bucket_mb": 0},
        {"priority": True, "bucket_mb": 0, "servers": 2},
        {"placement": "hashed", "bucket_mb": 0, "servers": 3, "colocate": True},
        {"accumulate": 3, "bucket_mb": 0},
        {"transport": "tcp", "rank_order": [2, 0, 1]},
        {"kvstore": "allreduce", "algorithm": "tree"},
    ],
    ids=str,
)
def test_how_gradients_travel_does_not_change_the_weights(alone, settings):
    assert distance(labkit.train(workers=3, **EPOCH, **settings), alone) < 1e-5


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce", "zero", "dist_device_sync"])
def test_clipping_schedules_and_decay_match_a_plain_loop(kvstore):
    data, model, sampler, momentum, clipped = load_dataset("digits"), fresh_model(), Sampler(1438, 0), 0, 0
    while (start := sampler.epochs) < 3:
        share = sampler.take(479, 0, 1)  # an epoch's last batch has one sample, so two workers have none
        grads = gradient(model, data.train.batch(share.rows), share.total)
        clipped += (norm := np.linalg.norm(grads)) > 2
        rate = 0.02 * 3 * min(sampler.epochs, 1) * (0.5 if start >= 2 else 1)
        momentum = 0.9 * momentum - rate * (grads * min(1, 2 / norm) + 0.01 * model.weights)
        model.weights += momentum
    assert 0 < clipped < 12

    schedule = {"lr": 0.02, "lr_scaling": "linear", "warmup_epochs": 1, "lr_epochs": [2], "lr_factor": 0.5}
    settings = {"workers": 3, "servers": 2, "global_batch_size": 479, "epochs": 3, "clip_norm": 2, "wd": 0.01}
    run = labkit.train(kvstore=kvstore, cluster=PAIRS, **schedule, **settings)
    for name, weights in model.named(model.weights).items():
        np.testing.assert_allclose(run.weights[name], weights, atol=1e-5)


def test_a_synchronous_run_repeats_bit_for_bit_whoever_is_slow():
    slow = [[labkit.Straggler(rank=rank, delay=0.002)] for rank in (0, 2)]
    assert distance(*(labkit.train(workers=3, steps=20, stragglers=each) for each in slow)) == 0


@pytest.mark.parametrize(("kvstore", "optimizer"), [("dist_async", "sgd"), ("dist_ssp", "dcasgd")])
def test_async_equals_a_serial_replay_of_its_recorded_order(runtime, kvstore, optimizer):
    run = labkit.train(kvstore=kvstore, optimizer=optimizer, workers=3, servers=2, steps=25, **runtime)
    assert run.steps.staleness.max() > 0
    worst = run.updates.groupby(["step", "rank"]).staleness.max()
    assert worst.tolist() == run.steps.staleness.tolist()

    data, model, samplers = load_dataset("digits"), fresh_model(), [Sampler(1438, 0) for _ in range(3)]
    rule = labkit.optimizer.create(optimizer, learning_rate=0.03, momentum=0.9)
    shards = dict(list(run.updates.groupby("offset")))
    parts = {offset: slice(offset, offset + rows["size"].iloc[0]) for offset, rows in shards.items()}
    history, states = {o: [model.weights[part].copy()] for o, part in parts.items()}, {o: {} for o in parts}
    pulled = (
        run.updates.assign(seen=lambda u: u.version - u.staleness).set_index(["rank", "step", "offset"]).seen
    )
    grads = {}
    for update in run.updates.sort_values("time").itertuples():
        push = update.rank, update.step
        if push not in grads:
            for offset, part in parts.items():
                model.weights[part] = history[offset][pulled[*push, offset]]
            share = samplers[update.rank].take(96, update.rank, 3)
            grads[push] = gradient(model, data.train.batch(share.rows), share.total).copy()
        versions = history[update.offset]
        assert len(versions) == update.version + 1
        versions.append(versions[-1].copy())
        stale = versions[update.version - update.staleness]
        rule.update(versions[-1], grads[push][parts[update.offset]], states[update.offset], stale)
    replayed = np.concatenate([versions[-1] for versions in history.values()])
    np.testing.assert_allclose(np.concatenate([w.ravel() for w in run.weights.values()]), replayed, atol=1e-5)


def test_local_sgd_that_averages_every_step_is_synchronous_sgd():
    settings = {"workers": 3, "steps": 10, "cluster": VIRTUAL}
    assert (
        distance(labkit.train(kvstore="local_sgd", local_steps=1, **settings), labkit.train(**settings))
        < 1e-5
    )


def test_a_rate_can_be_a_function_of_the_epoch():
    run = labkit.train(lr=lambda epoch: 0.1 / (1 + int(epoch)), lr_scaling="sqrt", workers=4, epochs=3)
    assert run.steps.groupby("epoch").lr.unique().explode().tolist() == [0.2, 0.1, 0.2 / 3]
