import numpy as np
import pytest
from helpers import simulate
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit.compression.compressors import COMPRESSORS, make_compressor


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
