import json
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import VIRTUAL, simulate
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.compression import compressed
from labkit.compression.compressors import (
    COMPRESSORS,
    compressor_from_meta,
    compressor_to_meta,
    make_compressor,
)

pytestmark = pytest.mark.untimed


def round_trip(setting, x):
    compressor = make_compressor(setting)
    packed = np.ascontiguousarray(compressor.encode(x, {})).reshape(-1).view("uint8")
    assert packed.nbytes == compressor.wire_size(x.shape)
    return compressor.decode(packed, x.shape).reshape(x.shape)


@pytest.mark.parametrize("name", COMPRESSORS)
@given(shape=st.lists(st.integers(1, 12), min_size=1, max_size=3), scale=st.sampled_from([0, 0.02, 30]))
def test_any_shape_packs_to_its_wire_size_and_loses_only_part(name, shape, scale):
    x = scale * np.random.default_rng(0).standard_normal(shape, "float32")
    assert np.linalg.norm(x - round_trip(name, x)) <= np.linalg.norm(x)


def test_each_compressor_sends_what_its_method_says():
    x = np.array([0.5, -0.25, 0.1, -2.0, 1 + 2**-8, 1 + 3 * 2**-8], "float32")
    assert round_trip({"type": "2bit", "threshold": 0.25}, x).tolist() == [0.25, -0.25, 0, -0.25, 0.25, 0.25]
    np.testing.assert_allclose(round_trip("1bit", x), np.sign(x) * np.abs(x).mean())
    assert round_trip({"type": "topk", "ratio": 0.3}, x).tolist() == [0, 0, 0, -2, 0, x[5]]
    assert round_trip("bf16", x).tolist() == [0.5, -0.25, 0.10009765625, -2, 1, 1 + 2**-6]  # ties go to even
    assert round_trip("fp16", x).tolist() == x.astype("float16").tolist()
    left, right = np.random.default_rng(0).standard_normal((2, 30, 2), "float32")
    np.testing.assert_allclose(round_trip("powersgd", left @ right.T), left @ right.T, atol=1e-4)


@pytest.mark.parametrize("store", ["dist_sync", "allreduce"])
@pytest.mark.parametrize("setting", [{"type": "2bit", "threshold": 4}, "1bit", "topk", "powersgd"], ids=str)
def test_error_feedback_delivers_everything_in_the_end(store, setting):
    grads = np.random.default_rng(0).uniform(-1, 1, (3, 20, 20)).astype("float32")

    def main(comm):
        kv, out = labkit.kvstore.create(store, comm), np.zeros((20, 20), "float32")
        kv.set_gradient_compression(setting)
        kv.init(0, out)
        kv.set_optimizer(labkit.optimizer.create("sgd", learning_rate=1 / 400))
        for _ in range(400):
            kv.pushpull(0, grads[comm.rank], out)
        return out

    first, *others = simulate(main, workers=3, servers=2)
    assert np.linalg.norm(first + grads.sum(axis=0)) < 0.06 * np.linalg.norm(grads.sum(axis=0))
    np.testing.assert_equal(others, [first, first])


@pytest.mark.parametrize("store", ["dist_sync", "allreduce", "zero"])
def test_half_precision_is_summed_in_float32(store):
    def main(comm):
        kv = labkit.kvstore.create(store, comm)
        kv.set_gradient_compression("fp16")
        kv.init(0, x := np.full(5, [1, 2048, 1, 1, 1][comm.rank], "float32"))
        kv.pushpull(0, x)  # in float16, 2048 + 1 is 2048
        return set(x)

    assert simulate(main, workers=5, servers=1) == [{2052}] * 5


def test_bfloat16_rounds_as_pytorch_does():
    torch = pytest.importorskip("torch")
    # Every bfloat16, so zeros, subnormals, infinities and NaNs too, and each on and around the tie above it.
    upper = np.arange(1 << 16, dtype="uint32") << 16
    lower = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    x = (upper[:, None] | lower).view("float32")
    expected = torch.from_numpy(x).bfloat16().float().numpy()
    with np.errstate(invalid="ignore"):  # some of the NaNs are signalling ones
        rounded = round_trip("bf16", x)
    numbers = ~np.isnan(x)
    np.testing.assert_array_equal(np.isnan(rounded), ~numbers)
    np.testing.assert_array_equal(rounded[numbers].view("uint32"), expected[numbers].view("uint32"))


@pytest.mark.parametrize(
    "setting",
    [*COMPRESSORS, {"type": "topk", "ratio": np.float32(0.5)}, {"type": "powersgd", "rank": np.int64(3)}],
    ids=str,
)
def test_a_server_rebuilds_a_built_in_compressor_from_plain_data(setting):
    compressor = make_compressor(setting)
    meta = json.loads(json.dumps(compressor_to_meta(compressor)))
    assert compressor_from_meta(meta, own=None) == compressor


def test_a_subclass_of_a_built_in_compressor_is_the_users_own():
    class Mine(COMPRESSORS["topk"]):
        pass

    mine = Mine()
    assert compressor_from_meta(compressor_to_meta(mine), own=mine) is mine
    assert list(COMPRESSORS) == ["fp16", "bf16", "2bit", "1bit", "topk", "powersgd"]
    with pytest.raises(labkit.ConfigError, match="servers lack the code"):
        compressor_from_meta(compressor_to_meta(mine), own=None)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"type": "topk", "ratio": 1.5}, "ratio=1.5 is not valid: .* less than or equal to 1"),
        ({"type": "topk", "ratio": 0}, "ratio=0 is not valid: .* greater than 0"),
        ({"type": "2bit", "threshold": np.inf}, "threshold=inf is not valid"),
        ({"type": "powersgd", "rank": 1.5}, "rank=1.5 is not valid"),
        ({"type": "fp16", "rank": 1}, "'fp16' has no argument 'rank'"),
        (labkit.Compressor(), "must define both encode and decode"),
    ],
)
def test_bad_settings_are_refused(setting, message):
    with pytest.raises(labkit.ConfigError, match=message):
        make_compressor(setting)


@dataclass(frozen=True)  # so nothing can be stored on it
class Unchanged(labkit.Compressor):
    def encode(self, x, state):
        self.log("encoded", x.size)
        return x

    def decode(self, packed, shape):
        return packed.view("float32")


def test_a_users_compressor_is_left_as_it_is_and_tried_once_for_each_shape():
    tried = []

    class Watched(Unchanged):
        def wire_size(self, shape):
            tried.append(shape)
            return super().wire_size(shape)

    def main(comm):
        compressor = Watched()
        for _ in range(3):
            compressed.allreduce(comm, np.ones(5, "float32"), compressor, [(2,), (3,)], {})
        return tried, vars(compressor)

    assert simulate(main, workers=1) == [([(2,), (3,)], {})]


def test_a_users_compressor_can_bring_its_own_allreduce_as_the_built_in_ones_do():
    class Summed(Unchanged):
        def allreduce_bucket(self, comm, x, shapes, state):
            state["calls"] = state.get("calls", 0) + 1
            self.log("calls", state["calls"])
            comm.allreduce(x)

    settings = {"kvstore": "allreduce", "workers": 2, "steps": 3, "cluster": VIRTUAL}
    run = labkit.train(compression=Summed(), **settings)
    np.testing.assert_equal(run.weights, labkit.train(**settings).weights)
    assert run.metrics.query("name == 'calls' and rank == 1").value.tolist() == [1, 2, 3]
    assert run.metrics.query("name == 'encoded'").empty
