import itertools
import json

import numpy as np
import pandas as pd
import pytest
from helpers import VIRTUAL, distance

import labkit
from labkit.record.journal import Journal

TABLES = ("steps", "spans", "epochs", "updates", "metrics", "changes")


@pytest.fixture(scope="module")
def run():
    slow = [labkit.Straggler(rank=1, factor=2)]
    return labkit.train(
        kvstore="dist_async", servers=2, epochs=2, bucket_mb=0, stragglers=slow, name="a/b: $c"
    )


def test_the_tables_have_their_documented_columns(run):
    assert " ".join(run.steps) == "rank step epoch start end samples loss lr staleness"
    assert " ".join(run.spans) == "role rank host lane step phase start end bytes key peer"
    assert " ".join(run.epochs) == "epoch time loss accuracy top_k_accuracy"
    assert set(run.spans.phase) >= {"data", "forward", "backward", "push", "wait", "pull", "update"}
    assert run.epochs.epoch.tolist() == [0, 1]


def test_a_run_comes_back_whole_from_its_folder_and_from_a_copy(run, tmp_path):
    for path in run.path, run.save(tmp_path / "deep" / "copy"):
        loaded = labkit.load(path)
        for table in TABLES:
            pd.testing.assert_frame_equal(getattr(loaded, table), getattr(run, table), check_exact=True)
        assert distance(loaded, run) == 0
        assert dict(loaded.config) == dict(run.config)
        for fact in ("name", "status", "clock", "throughput", "accuracy"):
            assert getattr(loaded, fact) == getattr(run, fact)
    assert run.plot().png().startswith(b"\x89PNG")


def test_no_run_is_ever_written_over(run):
    again = labkit.train(steps=1, name=run.name, cluster=VIRTUAL)
    assert again._record.info.id != run._record.info.id
    assert (again.path.name, again.path.parent) == (f"{run.path.name}-2", run.path.parent)
    with pytest.raises(FileExistsError):
        again.save(run.path)


def test_a_failed_write_leaves_the_last_good_state(run, tmp_path, monkeypatch):
    journal = Journal(run._record, tmp_path, is_copy=True)
    journal.flush()
    before = sorted(tmp_path.iterdir())

    def full(file):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(OSError, match="No space"):
        journal.flush(status="failed")
    assert (sorted(tmp_path.iterdir()), labkit.load(tmp_path).status) == (before, "finished")


@pytest.mark.parametrize("kvstore", ["dist_sync", "zero"])
def test_a_trace_has_named_rows_whose_spans_nest(runtime, tmp_path, kvstore):
    run = labkit.train(kvstore=kvstore, servers=3, steps=30, bucket_mb=0, **runtime)
    events = json.loads(run.export_trace(tmp_path / "trace.json").read_text())["traceEvents"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"].get("name") for e in events if e["ph"] == "M"}
    slices = sorted((e["pid"], e["tid"], e["ts"], -e["dur"], e["name"]) for e in events if e["ph"] == "X")
    assert len(slices) == len(run.spans) + len(run.steps)
    for (pid, tid), row in itertools.groupby(slices, lambda each: each[:2]):
        assert names["process_name", pid, 0].startswith(("worker ", "server "))
        assert not names["thread_name", pid, tid].startswith("main ")  # one row holds all of a main lane
        open_ends = []
        for _, _, start, negative_length, _ in row:
            open_ends = [end for end in open_ends if end > start]
            assert all(start - negative_length <= end for end in open_ends)
            open_ends.append(start - negative_length)


def test_a_model_with_numpys_integers_as_sizes_is_saved():
    model = labkit.nn.Sequential(
        labkit.nn.Conv(np.int64(1)), labkit.nn.MaxPool(np.int64(2)), labkit.nn.Dense()
    )
    run = labkit.launch(model=model, steps=2, cluster=VIRTUAL).wait(60)
    assert distance(labkit.load(run.path), run) == 0


def test_a_run_that_cannot_be_saved_still_ends_and_says_so(monkeypatch):
    def refuse(self, **final):
        raise TypeError("not JSON")

    monkeypatch.setattr(Journal, "flush", refuse)
    with pytest.warns(UserWarning, match="cannot be saved.*not JSON"):
        run = labkit.launch(steps=2, cluster=VIRTUAL).wait(60)
    assert run.weights
