"""Each layer's outputs and gradients, against PyTorch's."""

import numpy as np
import pytest

import labkit
from labkit import nn
from labkit.nn.zoo import MODELS

pytestmark = pytest.mark.untimed

torch = pytest.importorskip("torch")
T = torch.nn


class Residual(T.Module):
    def __init__(self, body, shortcut):
        super().__init__()
        self.body, self.shortcut = T.Sequential(*body), T.Sequential(*shortcut)

    def forward(self, x):
        return self.body(x) + self.shortcut(x)


PAIRS = {
    "dense": lambda: ([nn.Dense(7)], [T.Flatten(), T.LazyLinear(7)]),
    "relu": lambda: ([nn.ReLU()], [T.ReLU()]),
    "conv": lambda: ([nn.Conv(4)], [T.LazyConv2d(4, 3)]),
    "strided conv": lambda: ([nn.Conv(4, 4, 3, 2, bias=False)], [T.LazyConv2d(4, 4, 3, 2, bias=False)]),
    "max pool": lambda: ([nn.MaxPool()], [T.MaxPool2d(2)]),
    "overlapping pool": lambda: ([nn.ReLU(), nn.MaxPool(3, 2, 1)], [T.ReLU(), T.MaxPool2d(3, 2, 1)]),
    "average pool": lambda: ([nn.GlobalAvgPool()], [T.AdaptiveAvgPool2d(1)]),
    "batch norm": lambda: ([nn.BatchNorm()], [T.BatchNorm2d(3)]),
    "flat batch norm": lambda: (
        [nn.Dense(5), nn.BatchNorm()],
        [T.Flatten(), T.LazyLinear(5), T.BatchNorm1d(5)],
    ),
    "identity residual": lambda: (
        [nn.Residual([nn.Conv(3, padding=1)])],
        [Residual([T.Conv2d(3, 3, 3, padding=1)], [])],
    ),
    "projected residual": lambda: (
        [nn.Residual([nn.Conv(5, 3, 2, 1), nn.BatchNorm()], [nn.Conv(5, 1, 2)])],
        [Residual([T.Conv2d(3, 5, 3, 2, 1), T.BatchNorm2d(5)], [T.Conv2d(3, 5, 1, 2)])],
    ),
}


def ignore(layer):
    pass


@pytest.mark.parametrize("name", PAIRS)
def test_a_layer_matches_pytorch(name):
    ours, theirs = PAIRS[name]()
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((6, 2, 9, 7)), rng.integers(0, 4, 6)
    # The convolution in front takes the layer's input gradient into its own.
    model = nn.Sequential(nn.Conv(3, 1), *ours, nn.Dense()).build(x.shape[1:], 4, np.empty, "float64", 0)
    module = T.Sequential(T.Conv2d(2, 3, 1), *theirs, T.Flatten(), T.LazyLinear(4)).double()
    module.eval()(torch.tensor(x))
    model.weights[:] = rng.normal(0, 0.3, model.weights.size)
    T.utils.vector_to_parameters(torch.tensor(model.weights), module.parameters())

    calls = []
    loss = model.forward((x, y), calls.append)
    model.backward(calls.append, 1.0)
    expected = T.functional.cross_entropy(module.train()(torch.tensor(x)), torch.tensor(y), reduction="sum")
    expected.backward()
    assert loss == pytest.approx(expected.item())
    np.testing.assert_allclose(
        model.grads, torch.cat([p.grad.ravel() for p in module.parameters()]), atol=1e-9
    )
    np.testing.assert_allclose(model.predict(x), module.eval()(torch.tensor(x)).detach(), atol=1e-9)
    assert calls == [*range(len(model.layers)), *reversed(range(len(model.layers)))]


def test_dropout_matches_pytorch_given_the_same_mask():
    layer, x = nn.Dropout(0.25), np.random.default_rng(0).uniform(1, 2, (200, 100))
    y = layer.forward(x)
    theirs = T.functional.dropout(torch.tensor(x), 0.25).numpy()
    both = (y != 0) & (theirs != 0)
    np.testing.assert_allclose(y[both], theirs[both])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.01)
    np.testing.assert_allclose(layer.backward(x), y)
    layer.training = False
    assert layer.forward(x) is x


@pytest.mark.parametrize("name", ["lenet", "resnet20", "vgg16", "resnet18", "resnet50", "resnet152"])
def test_each_built_in_model_has_a_gradient_for_every_layer(name):
    model = MODELS[name]().build((3, 32, 32), 10, np.empty, "float32", 0)
    model.forward((np.random.default_rng(0).random((4, 3, 32, 32), "float32"), np.arange(4)), ignore)
    model.backward(ignore, 1.0)
    assert all(
        np.isfinite(g).all() and g.any() for key, g in model.named(model.grads).items() if "weight" in key
    )


def test_alexnet_takes_real_steps_on_dummy_under_dist_async():
    run = labkit.train(model="alexnet", dataset="dummy", kvstore="dist_async", batch_size=2, steps=2, lr=1e-4)
    assert (len(run.steps), sum(w.size for w in run.weights.values())) == (4, 61_100_840)
    assert np.isfinite(run.steps.loss).all()
    assert run.weights["dense3.bias"].any()


@pytest.mark.parametrize("kvstore", ["dist_sync", "dist_async"])
def test_batch_norm_and_dropout_give_one_score_and_resume_exactly(kvstore):
    model = nn.Sequential(nn.Conv(8), nn.BatchNorm(), nn.ReLU(), nn.Dropout(0.2), nn.Dense())
    settings = {
        "model": model,
        "kvstore": kvstore,
        "workers": 3,
        "global_batch_size": 479,  # an epoch's last batch is one sample
    }
    run, replica = labkit.train(steps=10, **settings), model.build((1, 8, 8), 10, np.empty, "float32", 0)
    for name, array in replica.export():
        array[...] = run.weights[name]
    x, y = labkit.data.sources.load_dataset("digits").validation.batch(slice(None))
    assert run.accuracy == pytest.approx((replica.predict(x).argmax(1) == y).mean())
    if kvstore == "dist_sync":
        np.testing.assert_equal(
            labkit.train(resume=labkit.train(steps=6, **settings), steps=10).weights, run.weights
        )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("alexnet", "needs larger images"),
        (nn.Sequential(nn.Dense(3)), r"end it with Dense\(\)"),
        (nn.Sequential(nn.Residual([nn.Conv(2)]), nn.Dense()), "but its shortcut"),
    ],
)
def test_a_model_that_does_not_fit_the_data_is_refused(model, message):
    with pytest.raises(labkit.ConfigError, match=message):
        labkit.launch(model=model)
