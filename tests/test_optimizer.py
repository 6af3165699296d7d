import numpy as np
import pytest

import labkit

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
    ],
)
def test_bad_arguments_are_refused(name, arguments, message):
    with pytest.raises(labkit.ConfigError, match=message):
        labkit.optimizer.create(name, **arguments)
