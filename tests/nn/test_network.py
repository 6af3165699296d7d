import numpy as np
import pytest

import labkit
from labkit import nn

pytestmark = pytest.mark.untimed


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
        (lambda: nn.mlp(hidden=(0,)), "Dense: units=0 is not valid: .* equal to 1"),
        (lambda: nn.Dense(2.0), "units=2.0 is not valid: .* integer"),
        (lambda: nn.Dense("64"), "units='64' is not valid"),
        (lambda: nn.Dense(True), "units=True is not valid: it should be a number"),
        (lambda: nn.Conv(0), "Conv: channels=0 is not valid"),
        (lambda: nn.Conv(4, padding=-1), "padding=-1 is not valid"),
        (lambda: nn.MaxPool(stride=0), "MaxPool: stride=0 is not valid"),
        (lambda: nn.Dropout(1), "rate=1 is not valid: it should be less than 1"),
        (lambda: nn.Dropout("half"), "rate='half' is not valid"),
        (lambda: nn.BatchNorm(momentum=2), "momentum=2 is not valid"),
        (lambda: nn.Residual(nn.ReLU()), "Residual: body=ReLU.. is not valid"),
        (lambda: nn.Residual([nn.ReLU]), "instance of Layer"),
    ],
)
def test_bad_models_are_refused(make, message):
    with pytest.raises(labkit.ConfigError, match=message):
        make()


def test_layers_take_numpys_numbers_and_subclasses_and_show_what_they_were_given():
    class Doubled(nn.Dense):
        def __init__(self, units):
            super().__init__(2 * units)

    model = nn.Sequential(
        nn.Conv(np.int64(2), np.int32(3)), nn.Dropout(np.float32(0.5)), Doubled(3), nn.Dense()
    )
    assert [layer.size for layer in model.describe((4, 4), classes=2)] == [20, 54, 14]
    assert repr(nn.Sequential(nn.Dropout(0), nn.Dense(64))) == "Sequential(Dropout(rate=0), Dense(units=64))"
