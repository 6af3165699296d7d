import numpy as np
import pytest

import labkit


def test_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    model = labkit.nn.mlp(hidden=(5, 4)).build((2, 3), 3, np.empty, "float64", seed=0)
    model.weights += rng.normal(0, 0.1, model.weights.size)
    batch = rng.standard_normal((7, 2, 3)), rng.integers(0, 3, 7)

    def loss(nudge):
        model.weights += nudge
        value = model.forward(batch, lambda layer: None)
        model.weights -= nudge
        return value

    expected = [(loss(nudge) - loss(-nudge)) / 2e-6 for nudge in np.eye(model.weights.size) * 1e-6]
    loss(0)
    model.backward(lambda layer: None, scale=0.5)
    np.testing.assert_allclose(model.grads, 0.5 * np.array(expected), atol=1e-7)


def test_weights_are_read_only_between_need_and_ready():
    model = labkit.nn.mlp(hidden=(5, 4)).build((6,), 3, np.empty, "float32", seed=0)
    weights, calls = model.weights.copy(), []

    def hook(verb, source):
        def call(layer):
            part = slice(model.offsets[layer], model.offsets[layer + 1])
            model.weights[part] = source[part]
            calls.append(f"{verb} {layer}")

        return call

    model.weights[:] = np.nan
    model.forward((np.ones((2, 6), "float32"), np.array([0, 1])), hook("need", weights))
    model.backward(hook("ready", weights * np.nan), 1.0)
    assert calls == ["need 0", "need 1", "need 2", "ready 2", "ready 1", "ready 0"]
    assert np.isfinite(model.grads).all()


def test_profiles_have_torchvisions_parameter_counts():
    counts = {
        "alexnet": 61_100_840,
        "vgg16": 138_357_544,
        "resnet18": 11_689_512,
        "resnet50": 25_557_032,
        "resnet152": 60_192_808,
    }
    assert {name: labkit.Profile(name).parameters for name in counts} == counts


def test_a_profile_takes_any_size_and_speed():
    profile = labkit.Profile(megabytes=95, layers=100, samples_per_second=25)
    layers = profile.describe((), 0)
    assert (len(layers), profile.megabytes) == (100, 95)
    assert sum(layer.forward.seconds + layer.backward.seconds for layer in layers) == pytest.approx(0.04)
    assert labkit.Profile("alexnet", megabytes=50).megabytes == pytest.approx(50)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: labkit.Profile("vgg61"), "Did you mean 'vgg16'"),
        (lambda: labkit.Profile(megabytes=5), "samples_per_second"),
        (lambda: labkit.Profile(megabytes=-5, samples_per_second=1), "megabytes=-5 is not valid"),
        (lambda: labkit.nn.mlp(hidden=(0,)), "whole number from 1 up"),
    ],
)
def test_bad_models_are_refused(make, message):
    with pytest.raises(labkit.ConfigError, match=message):
        make()
