"""A file that is damaged, or is not the one that the index was saved with, is refused by name and cause."""

import json
import shutil

import pytest
import safetensors.numpy
from helpers import DATA, VIRTUAL

import labkit
from labkit.record.checkpoint import Checkpoint
from labkit.record.index import encode_index
from labkit.record.journal import save_run
from labkit.record.loading import load_run, read_index
from labkit.record.tensor_files import decode_tensors, encode_tensors

SAMPLE = DATA / "run-v2"
TENSOR_FILES = ["part-00000.safetensors", "weights.safetensors", "checkpoint-00000.safetensors"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path / "run")


@pytest.fixture(scope="module")
def other_run():
    return labkit.train(steps=2, model=labkit.nn.mlp(hidden=4), cluster=VIRTUAL).path


def assert_refused(folder, file, cause):
    with pytest.raises(labkit.DataError, match=f"{file} cannot be read: .*{cause}"):
        labkit.load(folder)._record.checkpoint()


def flip(content, position, bit=0):
    flipped = bytearray(content)
    flipped[position] ^= 1 << bit
    return bytes(flipped)


@pytest.mark.parametrize("file", ["run.json", *TENSOR_FILES])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: flip(content, -30), "damaged"),
        (lambda content: content[:-9], "cut short"),
        (lambda content: content[:20], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: content[: len(content) // 2].ljust(len(content), b"\0"), "damaged"),
    ],
    ids=["a flipped bit", "no end", "only a start", "empty", "half copied"],
)
def test_a_damaged_file(folder, file, damage, cause):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    assert_refused(folder, file, cause)


def test_every_bit_of_a_tensor_file_is_checked():
    bias = labkit.load(SAMPLE).weights["dense1.bias"]
    content, entry = encode_tensors({"a": bias, "b": -bias}, "id")
    for position in range(len(content)):
        for bit in range(8):
            with pytest.raises(ValueError, match=r"damaged|no checksum"):
                decode_tensors(flip(content, position, bit), "id", entry)


@pytest.mark.parametrize("file", TENSOR_FILES)
def test_a_file_that_is_missing_or_from_another_run(folder, file, other_run):
    (folder / file).unlink()
    assert_refused(folder, file, "it is missing")
    for source in other_run, DATA / "run-v1":
        shutil.copy(source / file, folder)
        assert_refused(folder, file, "from another run")


def test_an_index_from_another_run(folder, other_run):
    loaded = labkit.load(folder)
    shutil.copy(other_run / "run.json", folder)
    assert_refused(folder, "safetensors", "from another run than the run.json")
    with pytest.raises(labkit.DataError, match=r"run.json cannot be read: it is now that of another run"):
        labkit.launch(resume=loaded)


@pytest.mark.parametrize("file", TENSOR_FILES)
def test_a_file_from_another_moment_of_the_run(folder, file, tmp_path):
    later = load_run(SAMPLE)
    later.columns("steps")["loss"][0] += 1
    later.weights["dense1.bias"] += 1
    later.unsaved = Checkpoint(9, [], later.weights)
    save_run(later, tmp_path / "later")
    shutil.copy(tmp_path / "later" / file, folder)
    assert_refused(folder, file, "from another moment of this run")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 2', '"version": 99', "needs a newer labkit"),
        ('"version": 2', '"version": 0', "its version is not valid"),
        ('"labkit-run"', '"other"', "its format is 'other'"),
        ('"workers": 2', '"workers": 3', "does not match its checksum"),
        ('"stragglers"', '"x"', "does not match its checksum"),
    ],
)
def test_an_edited_index(folder, old, new, cause):
    index = folder / "run.json"
    index.write_text(index.read_text().replace(old, new))
    assert_refused(folder, "run.json", cause)


@pytest.mark.parametrize("content", ["[]", "{}", "3", "[" * 100_000], ids=len)
def test_other_json(folder, content):
    (folder / "run.json").write_text(content)
    assert_refused(folder, "run.json", "")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: index.parts.append("../part-00000.safetensors"), "its parts.1 is not valid"),
        (lambda index: index.files.pop("weights.safetensors"), "weights.safetensors has no checksum"),
        (lambda index: index.facts.update(hosts=3), "its facts.hosts is not valid"),
        (lambda index: index.facts.pop("id"), "every run has an id"),
        (lambda index: setattr(index.tables["steps"].columns[0], "dtype", "date"), "needs a newer labkit"),
        (lambda index: setattr(index.tables["steps"].columns[0], "dtype", "text"), "steps.rank holds text"),
    ],
)
def test_an_index_that_is_whole_but_makes_no_sense(folder, change, cause):
    index = read_index(folder)
    change(index)
    (folder / "run.json").write_bytes(encode_index(index))
    assert_refused(folder, "run.json", cause)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_that_an_editor_has_saved_again_still_opens(tmp_path, encoding):
    record = load_run(SAMPLE)
    record.info.name = "Zoë"
    save_run(record, tmp_path)
    index = tmp_path / "run.json"
    text = json.dumps(json.loads(index.read_bytes()), indent="\t", sort_keys=True, ensure_ascii=False)
    assert '"timeout": 60.0' in text
    index.write_text(text.replace('"timeout": 60.0', '"timeout": 60'), encoding, newline="\r\n")
    assert load_run(tmp_path).info == record.info


def test_weights_that_another_program_saved_again(folder):
    file = folder / "weights.safetensors"
    file.write_bytes(safetensors.numpy.save(safetensors.numpy.load(file.read_bytes())))
    assert_refused(folder, file.name, "it has no checksum")


def test_a_folder_that_is_no_run(tmp_path):
    for path in tmp_path, tmp_path / "absent":
        with pytest.raises(labkit.DataError, match="is not a saved run"):
            labkit.load(path)
