import os
import pickle

import numpy as np
import pytest
from PIL import Image

from labkit.data import token_arrays
from labkit.data.tokens import load_tokens
from labkit.errors import ConfigError, DataError

TEXT = "Un café, s'il vous plaît: 3 €.\nVoilà.\n" * 20
TOKENS = np.random.default_rng(0).integers(0, 50_000, 1000)


def everything(split):
    """The tokens of all the windows, in order."""
    inputs, targets = split.batch(np.arange(split.length))
    return [int(inputs[0, 0]), *targets.ravel().tolist()]


def with_header(magic, dtype, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = magic, 1, len(tokens)
    return header.tobytes() + tokens.astype(dtype).tobytes()


def test_windows_follow_each_other_and_the_end_is_held_out():
    data = load_tokens(np.arange(100), None, 4, None)
    inputs, targets = data.train.batch(np.array([2, 0]), (0,))
    assert inputs.tolist() == [[8, 9, 10, 11], [0, 1, 2, 3]]
    assert targets.tolist() == [[9, 10, 11, 12], [1, 2, 3, 4]]
    assert inputs.dtype == targets.dtype == np.int32
    assert everything(data.train) == list(range(89))
    assert everything(data.validation) == list(range(90, 99))
    assert data.train.batch(np.arange(0))[0].shape == (0, 4)
    summary = data.summary()
    assert (summary["vocab"], summary["is_text"], summary["classes"]) == (100, False, [])
    assert "largest token" in summary["notes"][0]


def test_validation_is_a_fraction_or_a_source():
    assert load_tokens(TOKENS, 0, 1, None).validation is None
    assert everything(load_tokens(TOKENS, 0.25, 1, None).validation) == TOKENS[750:].tolist()
    data = load_tokens(TOKENS, np.array([1, 60_000]), 1, None)
    assert (everything(data.validation), data.vocab) == ([1, 60_000], 60_001)


def test_a_large_set_holds_out_less_and_says_so():
    data = load_tokens(np.zeros(6_000_000, "uint8"), None, 1, 2)
    assert data.validation.length == 499_999
    assert "500,000" in data.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_gives_the_same_tokens_however_it_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "book.txt"
    file.write_text(TEXT, encoding, newline=newline)
    data = load_tokens(file, 0, 1, None)
    assert bytes(everything(data.train)) == TEXT.encode()
    assert (data.vocab, data.is_text) == (256, True)


def test_a_folder_of_text(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "z.md").write_text("one")
    (tmp_path / "b.txt").write_text("two\n", "utf-16")
    (tmp_path / ".hidden").write_text("three")
    Image.new("L", (4, 4)).save(tmp_path / "cover.png")
    data = load_tokens(tmp_path, 0, 1, 300)
    assert (bytes(everything(data.train)), data.vocab) == (b"one\ntwo\n", 300)
    assert data.notes == ["Passed over, as hidden: .hidden.", "Passed over, as not text: cover.png."]


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("plain.bin", lambda file: TOKENS.astype("<u2").tofile(file)),
        ("gpt2.bin", lambda file: file.write_bytes(with_header(20240520, "<u2", TOKENS))),
        ("llama.bin", lambda file: file.write_bytes(with_header(20240801, "<u4", TOKENS))),
        ("wide.npy", lambda file: np.save(file, TOKENS)),
        ("big_endian.npy", lambda file: np.save(file, TOKENS.astype(">i4"))),
    ],
)
def test_token_files_are_pickled_by_path(tmp_path, name, write):
    write(tmp_path / name)
    pickled = pickle.dumps(load_tokens(tmp_path / name, 0, 1, None))
    data = pickle.loads(pickled)
    assert len(pickled) < 2 * len(TOKENS)
    assert (everything(data.train), data.vocab) == (TOKENS.tolist(), TOKENS.max() + 1)


def test_nanogpts_folder(tmp_path):
    TOKENS[:900].astype("<u2").tofile(tmp_path / "train.bin")
    TOKENS[900:].astype("<u2").tofile(tmp_path / "val.bin")
    (tmp_path / "meta.pkl").write_bytes(b"not a pickle")
    (tmp_path / "input.txt").write_text("text")
    data = load_tokens(tmp_path, None, 1, 50_304)
    assert everything(data.train) + everything(data.validation) == TOKENS.tolist()
    assert (data.vocab, data.notes) == (50_304, [])


def test_windows_run_across_shards(tmp_path):
    for number, shard in enumerate(np.split(TOKENS, [5, 7, 400])):
        np.save(tmp_path / f"web_train_{number:03}.npy", shard)
    np.save(tmp_path / "web_val_000.npy", TOKENS[:10])
    np.save(tmp_path / "interval.npy", TOKENS)
    data = load_tokens(tmp_path, None, 9, 50_000)
    assert everything(data.train) == TOKENS.tolist()
    assert everything(data.validation) == TOKENS[:10].tolist()
    assert "interval.npy" in data.notes[0]


def test_a_worker_takes_a_copy_but_no_changed_or_missing_file(tmp_path):
    file = tmp_path / "tokens.npy"
    np.save(file, TOKENS)
    pickled = pickle.dumps(load_tokens(file, 0, 1, None).train)
    os.utime(file, (1e9, 1e9))
    assert everything(pickle.loads(pickled)) == TOKENS.tolist()
    np.save(file, TOKENS[::-1])
    os.utime(file, (1e9, 1e9))
    with pytest.raises(DataError, match="has changed"):
        everything(pickle.loads(pickled))
    file.unlink()
    with pytest.raises(DataError, match="same path"):
        everything(pickle.loads(pickled))


def test_token_is_equal_only_for_equal_data(tmp_path):
    def token(source, validation=None, seq_len=4, vocab=None):
        return load_tokens(source, validation, seq_len, vocab).token()

    assert token(TOKENS) == token(TOKENS.astype("uint16"))
    changes = [token(TOKENS[::-1]), token(TOKENS, 0.2), token(TOKENS, seq_len=5), token(TOKENS, vocab=60_000)]
    assert len({token(TOKENS), *changes}) == 5
    file = tmp_path / "tokens.npy"
    np.save(file, TOKENS)
    before = token(file)
    assert token(file) == before
    np.save(file, TOKENS[::-1])
    assert token(file) != before


def test_a_token_out_of_range_is_found_in_any_block(tmp_path, monkeypatch):
    monkeypatch.setattr(token_arrays, "_BLOCK", 16)
    np.save(tmp_path / "tokens.npy", np.arange(100))
    with pytest.raises(DataError, match=r"tokens\.npy has the token 70 at index 70, but with vocab=70"):
        load_tokens(tmp_path / "tokens.npy", 0, 4, 70)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.bin", b"", "is empty"),
        ("a.txt", b"abcd", "too few tokens: 4"),
        ("a.txt", b"a" * 20, "validation=0"),
        ("a.bin", b"abc", "odd number of bytes"),
        ("a.bin", TOKENS.astype("<u4").tobytes(), "32 or 64 bits"),
        ("a.bin", with_header(20240520, "<u2", TOKENS)[:-2], "header's 1,000 tokens"),
        ("a.npy", b"some text", "not a whole .npy"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not text"),
        ("data_batch_1.bin", bytes(2 * 3073), "CIFAR"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        load_tokens(tmp_path / name, None, 4, None)


@pytest.mark.parametrize(
    ("dataset", "validation", "error", "message"),
    [
        ("digits", None, ConfigError, "set of images"),
        ((TOKENS, TOKENS), None, ConfigError, "a pair"),
        (TOKENS, 1.5, ConfigError, "fraction"),
        ("no such book.txt", None, DataError, "does not exist"),
        (TOKENS / 2, None, DataError, "float64"),
        (TOKENS.reshape(10, 100), None, DataError, "one long row"),
        (np.array([1, -100]), None, DataError, "-100 at index 1"),
        (np.array([1, 2**31]), None, DataError, "2147483648 at index 1"),
    ],
)
def test_other_data_is_refused(dataset, validation, error, message):
    with pytest.raises(error, match=message):
        load_tokens(dataset, validation, 4, None)


def test_text_needs_256_tokens_and_text_to_validate_on(tmp_path):
    with pytest.raises(DataError, match="no text"):
        load_tokens(tmp_path, None, 4, None)
    (tmp_path / "book.txt").write_text(TEXT, "utf-8")
    with pytest.raises(ConfigError, match="vocab=65 is too small"):
        load_tokens(tmp_path, None, 4, 65)
    with pytest.raises(DataError, match="same form"):
        load_tokens(tmp_path, TOKENS, 4, None)
