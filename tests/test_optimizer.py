import json

import numpy as np
import pytest

import labkit
from labkit.optimizer import MultiFactorScheduler

GRADS = np.random.default_rng(0).standard_normal((5, 70_001))  # longer than two of the blocks it works in
START = np.random.default_rng(1).standard_normal(70_001)


def run(name, pulled=None, **arguments):
    optimizer, weights, state = labkit.optimizer.create(name, **arguments), START.copy(), {}
    for grads in GRADS:
        optimizer.update(weights, grads, state, pulled)
    return weights


def test_adamw_decays_the_weights_apart_from_the_gradient():
    w, m, v = START, 0, 0
    for t, g in enumerate(GRADS, start=1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w * (1 - 0.1 * 0.5) - 0.1 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
    np.testing.assert_allclose(run("adamw", learning_rate=0.1, wd=0.5), w, atol=1e-12)


def test_dcasgd_corrects_for_the_distance_from_the_pulled_weights():
    w, m = START, 0
    for g in GRADS:
        h = np.clip(0.5 * g, -0.8, 0.8)
        m = 0.9 * m - 0.1 * (h + 0.01 * w + 0.04 * h**2 * (w - START))
        w = w + m
    arguments = {"learning_rate": 0.1, "momentum": 0.9, "wd": 0.01, "rescale_grad": 0.5, "clip_gradient": 0.8}
    np.testing.assert_allclose(run("dcasgd", pulled=START, **arguments), w, atol=1e-12)
    np.testing.assert_array_equal(run("dcasgd", **arguments), run("sgd", pulled=START, **arguments))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("adma", {}, "Did you mean 'adam"),
        ("sgd", {"lr": 0.1}, "Did you mean 'learning_rate'"),
        ("sgd", {"momentum": 1}, "momentum=1 is not valid"),
        ("adam", {"learning_rate": float("nan")}, "learning_rate=nan is not valid"),
        ("adam", {"momentum": 0.9}, "'adam' has no argument 'momentum'"),
        ("adam", {"beta2": 1.0}, "beta2=1.0 is not valid"),
        ("sgd", {"wd": "0.1"}, "wd='0.1' is not valid"),
        ("sgd", {"clip_gradient": -1}, "clip_gradient=-1 is not valid"),
        ("sgd", {"lr_scheduler": [10, 20]}, "lr_scheduler=.10, 20. is not valid"),
    ],
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(labkit.ConfigError, match=message):
        labkit.optimizer.create(name, **arguments)


def test_arguments_become_plain_numbers_that_a_message_can_carry():
    optimizer = labkit.optimizer.create(
        "sgd", wd=np.float32(0.5), rescale_grad=np.int64(2), multi_precision=1
    )
    optimizer.set_learning_rate(np.float64(0.25))
    assert json.loads(json.dumps(vars(optimizer))) == {
        "learning_rate": 0.25,
        "wd": 0.5,
        "rescale_grad": 2,
        "clip_gradient": None,
        "multi_precision": True,
        "lr_scheduler": None,
        "momentum": 0,
    }
    with pytest.raises(labkit.ConfigError, match="learning_rate=-1 is not valid"):
        optimizer.set_learning_rate(-1)


@pytest.mark.parametrize("steps", [[2, 4], (2.5, 4.0), range(2, 5, 2), [np.int64(2), np.int32(4)]], ids=str)
def test_a_scheduler_takes_any_sequence_of_numbers(steps):
    assert list(map(MultiFactorScheduler(steps, 0.5), range(1, 6))) == [1, 1, 0.5, 0.5, 0.25]


@pytest.mark.parametrize(
    ("steps", "factor", "message"),
    [
        (10, 0.1, "steps=10"),
        ([0], 0.1, "steps.0.=0"),
        ("12", 0.1, "steps.0.='1'"),
        ([1], np.nan, "factor=nan"),
    ],
)
def test_a_bad_scheduler_is_refused(steps, factor, message):
    with pytest.raises(labkit.ConfigError, match=f"MultiFactorScheduler: {message} is not valid"):
        MultiFactorScheduler(steps, factor)
