"""A run's folder opens at every moment of a save: after a crash, a failed write, or in another process."""

import shutil
from itertools import count
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open

from labkit.record.checkpoint import Checkpoint
from labkit.record.events import Recorder
from labkit.record.journal import Journal, save_run
from labkit.record.loading import load_run
from labkit.record.record import Record, RunInfo
from labkit.record.tables import SpanRow


@pytest.fixture
def record():
    return Record(RunInfo("run", {"workers": 1}))


@pytest.fixture
def journal(record, tmp_path):
    """Of a record that has saved one step."""
    (tmp_path / "run").mkdir()
    journal = Journal(record, tmp_path / "run")
    take_a_step(record)
    journal.flush()
    return journal


def take_a_step(record):
    """Add a span, and set the weights and the checkpoint to the number of steps so far."""
    step = record.count("spans") + 1
    record.weights = {"w": np.full(3, step, "float32")}
    recorder = Recorder()
    recorder.add(SpanRow("worker", 0, "main", step, f"phase {step}", step, step + 1, -1, "", -1))
    record.add_checkpoint(Checkpoint(step, [{}], {"0/w": record.weights["w"]}))
    record.add(recorder.drain())


def step_saved_in(folder):
    """On which the rows, the weights and the checkpoint must agree."""
    saved = load_run(folder)
    step = saved.count("spans")
    assert saved.weights["w"][0] == saved.checkpoint().tensors["0/w"][0] == saved.checkpoint().step == step
    return step


def before_each(patch, methods, action):
    """Call `action(path)` before each call of these methods of `Path`."""
    for name in methods:
        method = getattr(Path, name)

        def patched(path, *args, method=method, **options):
            action(path)
            return method(path, *args, **options)

        patch.setattr(Path, name, patched)


def kinds_of_file(folder):
    return sorted(file.name.partition("-")[0] for file in folder.iterdir() if "part" not in file.name)


def test_a_crash_at_any_moment_leaves_the_old_state_or_the_new(record, journal, tmp_path, monkeypatch):
    moments = []

    def keep_a_copy(path):
        moments.append(shutil.copytree(journal.folder, tmp_path / f"moment-{len(moments)}"))

    take_a_step(record)
    with monkeypatch.context() as patch:
        before_each(patch, ["replace", "unlink"], keep_a_copy)
        journal.flush()
    steps = [step_saved_in(folder) for folder in [*moments, journal.folder]]
    assert (steps, set(steps)) == (sorted(steps), {1, 2})
    assert kinds_of_file(journal.folder) == ["checkpoint", "run.json", "weights.safetensors"]


@pytest.mark.parametrize("failing", range(5), ids=["part", "weights", "checkpoint", "index", "renaming"])
def test_the_next_flush_makes_up_for_a_failed_one(record, journal, failing, monkeypatch):
    calls = count()

    def fail_once(path):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    before_each(monkeypatch, ["replace"], fail_once)
    take_a_step(record)
    with pytest.raises(OSError, match="No space"):
        journal.flush()
    assert step_saved_in(journal.folder) in (1, 2)
    take_a_step(record)
    journal.flush()
    assert step_saved_in(journal.folder) == 3
    assert kinds_of_file(journal.folder) == ["checkpoint", "run.json", "weights.safetensors"]


@pytest.mark.parametrize("replaced", ["weights.safetensors", "checkpoint-00000.safetensors"])
def test_a_file_is_replaced_just_before_it_is_read(record, journal, replaced, monkeypatch):
    def save_meanwhile(path):
        if path.name == replaced and record.count("spans") == 1:
            take_a_step(record)
            journal.flush()

    before_each(monkeypatch, ["read_bytes"], save_meanwhile)
    assert load_run(journal.folder).checkpoint().step == 2


def test_a_checkpoint_that_windows_will_not_delete_goes_later(record, journal, monkeypatch):
    def refuse(path):
        if path.name == "checkpoint-00000.safetensors":
            raise PermissionError

    take_a_step(record)
    with monkeypatch.context() as patch:
        before_each(patch, ["unlink"], refuse)
        journal.flush()
    assert step_saved_in(journal.folder) == 2
    journal.flush()
    assert kinds_of_file(journal.folder) == ["checkpoint", "run.json", "weights.safetensors"]


def test_a_flush_with_nothing_new_writes_only_the_index_and_reads_nothing(journal, monkeypatch):
    opened = []
    before_each(monkeypatch, ["open"], opened.append)
    journal.flush()
    assert ["run.json" in path.name for path in opened] == [True]


def test_old_spans_are_read_back_from_the_disk(record, journal, tmp_path, monkeypatch):
    monkeypatch.setattr("labkit.record.record._SPANS_HELD", 2)
    monkeypatch.setattr("labkit.record.record._FEWEST_SPANS_DROPPED", 1)
    for _ in range(7):
        take_a_step(record)
        journal.flush()
    save_run(record, tmp_path / "copy")
    assert record.columns("spans")["step"].tolist() == [7, 8]
    assert record.spans_between(1.5, 2.5)["step"].tolist() == [1, 2]
    for each in record, load_run(tmp_path / "copy"):
        assert each.frame("spans").phase.tolist() == [f"phase {step}" for step in range(1, 9)]


def test_any_array_comes_back_and_other_programs_can_open_it(record, tmp_path):
    matrix = np.arange(6).reshape(2, 3)
    record.weights = {
        "z bfloat16": matrix.astype(ml_dtypes.bfloat16),
        "float16": matrix.astype("float16"),
        "transposed": matrix.T,
        "big-endian": matrix.astype(">f4"),
        "flags": matrix > 2,
        "scalar": np.array(7),
        "empty": np.zeros((0, 3)),
    }
    save_run(record, tmp_path)
    loaded = load_run(tmp_path).weights
    assert list(loaded) == list(record.weights)
    with safe_open(tmp_path / "weights.safetensors", "numpy") as file:
        assert file.metadata()["run"] == record.info.id
        for name, array in record.weights.items():
            for copy in loaded[name], file.get_tensor(name):
                assert (copy.dtype.name, copy.shape) == (array.dtype.name, array.shape)
                assert copy.tolist() == array.tolist()


def test_info_that_json_changes_or_utf8_cannot_hold_still_matches_its_checksum(record, tmp_path):
    record.info.name = "a file name that is not UTF-8: \udce9"
    record.info.cluster = {"slow_hosts": {10: 2.0, 9: float("inf")}, "curve": (1e300, -0.0, float("nan"))}
    save_run(record, tmp_path)
    assert load_run(tmp_path).info.name == record.info.name
