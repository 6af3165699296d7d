"""The samples in tests/data, which every later labkit must open."""

import hashlib
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from helpers import DATA, VIRTUAL, distance

import labkit
from labkit.record.folders import saved_runs

TABLES = ("steps", "spans", "epochs", "updates", "metrics", "changes")


@pytest.fixture
def version_1(tmp_path):
    return shutil.copytree(DATA / "run-v1", tmp_path / "old")


def fingerprint(folder):
    files = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    return files, [path.stat().st_mtime_ns for path in [folder, *sorted(folder.iterdir())]]


def edit_index(folder, change):
    index = json.loads((folder / "run.json").read_bytes())
    change(index)
    (folder / "run.json").write_text(json.dumps(index))


def test_format_version_1_still_opens():
    run = labkit.load(DATA / "run-v1")
    assert (run.status, run.clock, run.config.kvstore) == ("stopped", "virtual", "dist_async")
    assert run.config.stragglers[0].delay == 0.001
    assert [len(getattr(run, table)) for table in TABLES] == [10, 107, 1, 10, 1, 1]
    assert run.weights["dense1.weight"].shape == (4, 64)
    assert (run.accuracy, run.throughput) == pytest.approx((0.0362117, 1643014.92))
    assert run._record.info.id == "2a6ebe84ec188ee34b58568f460a22d4"


def test_every_array_of_version_1_comes_through():
    record = labkit.load(DATA / "run-v1")._record
    index = json.loads((DATA / "run-v1/run.json").read_bytes())
    for name, array in safetensors.numpy.load_file(DATA / "run-v1/part-00000.safetensors").items():
        table, column = name.split(".")
        np.testing.assert_array_equal(record.columns(table)[column], array, strict=True)
    assert record.words()[: len(index["words"])] == index["words"]
    assert {name: getattr(record.info, name) for name in index["facts"]} == index["facts"]
    checkpoint = record.checkpoint()
    assert (checkpoint.step, checkpoint.info) == (2, index["checkpoint"]["facts"])
    for file, tensors in ("weights", record.weights), ("checkpoint-00000", checkpoint.tensors):
        np.testing.assert_equal(tensors, safetensors.numpy.load_file(DATA / f"run-v1/{file}.safetensors"))


def test_version_1_is_used_and_saved_as_version_2_with_its_folder_untouched(version_1, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_RUNS", str(tmp_path))
    before = fingerprint(version_1)
    old = labkit.load(version_1)
    assert saved_runs(10) == {version_1: old._record.info}
    assert old.what_if(workers=3).status == "finished"
    rest = labkit.train(resume=version_1, model=labkit.nn.mlp(hidden=4), steps=6, cluster=VIRTUAL)
    assert (rest.steps.step.min(), rest.steps.step.max()) == (2, 5)
    new = labkit.load(old.save(tmp_path / "new"))
    assert fingerprint(version_1) == before

    assert json.loads((new.path / "run.json").read_bytes())["version"] == 2
    for table in TABLES:
        pd.testing.assert_frame_equal(getattr(new, table), getattr(old, table), check_exact=True)
    assert (distance(new, old), new._record.info) == (0, old._record.info)
    assert repr(new.diagnose()) == repr(old.diagnose())
    np.testing.assert_equal(vars(new._record.checkpoint()), vars(old._record.checkpoint()))


@pytest.mark.parametrize(
    ("kvstore", "waits"),
    [
        ("dist_async", "never"),
        ("dist_ssp", "at times"),
        ("local_sgd", "at times"),
        ("dist_sync", "each step"),
        ("Gossip", "each step"),
        (None, "each step"),
    ],
)
def test_version_1_learns_from_its_store_whether_workers_wait(version_1, kvstore, waits):
    edit_index(version_1, lambda index: index["facts"]["settings"].update(kvstore=kvstore))
    assert labkit.load(version_1)._record.info.waits_for_others == waits


def test_a_version_1_run_keeps_its_id_as_it_goes_on_and_shares_it_with_no_other(version_1):
    first = labkit.load(version_1)._record.info.id
    edit_index(version_1, lambda index: index["facts"].update(status="failed", changes=[]))
    assert labkit.load(version_1)._record.info.id == first
    edit_index(version_1, lambda index: index["facts"].update(created="another day"))
    assert labkit.load(version_1)._record.info.id != first


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda index: index.pop("facts"), "run.json cannot be read: its facts is not valid"),
        (lambda index: index["facts"].pop("name"), "run.json cannot be read: its facts.name is not valid"),
        (lambda index: index["words"].pop(), "part-00000.safetensors cannot be read: .* has words that"),
        (lambda index: index["weights"].append("x"), "weights.safetensors cannot be read: it lacks 'x'"),
    ],
)
def test_a_damaged_index_of_version_1_is_refused(version_1, change, message):
    edit_index(version_1, change)
    with pytest.raises(labkit.DataError, match=message):
        labkit.load(version_1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-9], "it is damaged"),
        (lambda content: content.replace(b"steps.loss", b"steps.lost"), "its columns of steps are not"),
        (lambda content: content.replace(b"F64", b"I64", 1), "has the wrong length or dtype"),
        (lambda content: (DATA / "run-v2/part-00000.safetensors").read_bytes(), "from another run"),
    ],
)
def test_a_damaged_part_of_version_1_is_refused(version_1, damage, cause):
    part = version_1 / "part-00000.safetensors"
    part.write_bytes(damage(part.read_bytes()))
    with pytest.raises(labkit.DataError, match=f"{part.name} cannot be read: .*{cause}"):
        labkit.load(version_1)


def test_format_version_2_still_opens_and_resumes():
    run = labkit.load(DATA / "run-v2")
    assert (run.status, run.clock, run.config.kvstore) == ("finished", "virtual", "dist_ssp")
    assert [len(getattr(run, table)) for table in TABLES] == [8, 90, 2, 8, 1, 0]
    assert (run.accuracy, run.throughput) == pytest.approx((0.02785515, 548497.162))
    rest = labkit.train(resume=run.path, model=labkit.nn.mlp(hidden=4), steps=6, cluster=VIRTUAL)
    assert rest.steps.step.tolist() == [4, 4, 5, 5]
    assert 0 < distance(rest, run) < 0.1
