import gzip
import struct

import numpy as np
import pytest
from helpers import VIRTUAL

import labkit
from labkit.data.sources import load_dataset

pytestmark = pytest.mark.untimed

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (30, 4, 5), "uint8"), RNG.integers(0, 3, 30, "uint8")


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:20])))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(idx(LABELS[:20]))
    (tmp_path / "T10K-IMAGES-IDX3-UBYTE").write_bytes(gzip.compress(idx(IMAGES[20:])))
    (tmp_path / "t10k-labels-idx1-ubyte.gz").write_bytes(idx(LABELS[20:]))
    (tmp_path / "._train-images-idx3-ubyte.gz").write_bytes(b"what macOS leaves")
    return tmp_path


def test_idx_files_are_read_however_they_are_named_or_zipped(folder):
    data = load_dataset(folder)
    for split, rows in (data.train, slice(20)), (data.validation, slice(20, 30)):
        x, y = split.batch(slice(None))
        np.testing.assert_allclose(x, IMAGES[rows, None] / 255, rtol=1e-6)
        np.testing.assert_array_equal(y, LABELS[rows])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (idx(IMAGES[:20])[:-1], "promises 400 bytes of values, and it has only 399"),
        (idx(IMAGES[:20]) + b"x", "and it has more"),
        (gzip.compress(idx(IMAGES[:20]))[:-20], "ended before"),
        (idx(IMAGES[:20])[:9], "ends within its header"),
        (b"<html>Not found</html>", "not those of an IDX file"),
        (struct.pack(">HBB3I", 0, 8, 3, 2**31, 2**31, 9), "more than half this machine's memory"),
        (idx(IMAGES[:19]), r"20 labels for features of shape \(19, 1, 4, 5\)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_idx_file_is_named(folder, content, message):
    (folder / "train-images-idx3-ubyte.gz").write_bytes(content)
    with pytest.raises(labkit.DataError, match=f"train-images-idx3-ubyte.gz.*{message}"):
        load_dataset(folder)


def test_digits_is_the_real_set():
    data = load_dataset("digits")
    assert (len(data.train), len(data.validation), data.shape) == (1438, 359, (1, 8, 8))
    assert np.bincount([*data.train.y, *data.validation.y]).tolist() == [
        178,
        182,
        177,
        183,
        181,
        182,
        181,
        179,
        174,
        180,
    ]


def test_arrays_in_any_units_with_text_labels_train():
    x = RNG.standard_normal((600, 2))
    dataset = (x * [1e6, 1e-3] + [5e6, 0]).tolist(), np.where(x.sum(axis=1) > 0, "yes", "no")
    assert labkit.train(dataset=dataset, cluster=VIRTUAL).accuracy > 0.93


def test_dummy_trains_and_validation_can_be_left_out():
    run = labkit.train(dataset="dummy", validation=0, steps=40)
    assert np.isnan(run.accuracy)
    assert run.steps.loss.iloc[-1] < run.steps.loss.iloc[0] / 2


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([[1], [np.nan]], [0, 1], "sample 1 has a feature that is NaN"),
        ([[1], [2, 3]], [0, 1], "not a table of numbers"),
        ([["a"], ["b"]], [0, 1], "not a table of numbers"),
        ([[1], [2]], [0], "1 labels for features"),
        ([], [], "0 labels"),
        ([[1], [2]], [0, 0.5], "sample 1 has the label 0.5"),
        ([[1], [2]], ["a", None], "sample 1 has no label"),
        ([[1], [2]], np.eye(2), "one-hot"),
        ([[1], [2]], [3, 3], "the same label"),
    ],
)
def test_bad_arrays_are_explained(x, y, message):
    with pytest.raises(labkit.DataError, match=message):
        load_dataset((x, y), validation=0)
