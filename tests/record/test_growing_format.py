"""A later labkit, with more columns, tables and fields, and this one open each other's runs."""

import json
import math
import os
import shutil
from typing import Annotated, NamedTuple

import numpy as np
import pandas as pd
import pytest
from helpers import DATA, ROOT, python

import labkit
from labkit.record.index import encode_index
from labkit.record.loading import load_run, read_index
from labkit.record.markdown import tables_as_markdown
from labkit.record.schema import Float32, Int64, Table, Text, table_of
from labkit.record.tables import TABLES
from labkit.record.tensor_files import decode_tensors, encode_tensors

NEW_COLUMNS = """
    attempt: Annotated[Int32, "How often the run had restarted"] = 7
    weather: Annotated[Text, "As it was"] = "unheard of"
    warmth: Annotated[Float32, "In degrees"] = float("nan")
"""
NEW_TABLE = '''
@table("visits", sorted_by=("time",))
class VisitRow(NamedTuple):
    """A row for each visitor."""

    who: Annotated[Text, "The visitor"]
    time: Annotated[Float64, "When they came"]
'''
LATER_SCRIPT = """
import labkit
from labkit.record.events import Recorder
from labkit.record.markdown import tables_as_markdown
from labkit.record.tables import StepRow, VisitRow

assert "`attempt` | int32 | How often" in tables_as_markdown() and "### `visits`" in tables_as_markdown()
for sample in "run-v1", "run-v2":
    old = labkit.load(sample)
    assert (set(old.steps.attempt), set(old.steps.weather)) == ({7}, {"unheard of"})
    assert old.steps.warmth.isna().all() and old.steps.warmth.dtype == "float32"
    assert list(old._record.frame("visits")) == ["who", "time"]
    assert (old._record.count("visits"), old._record.info.mood) == (0, "calm")
    assert old.diagnose().sentence

run = labkit.train(steps=3, cluster=labkit.VirtualCluster())  # the loop knows nothing of the new columns
recorder = Recorder()
recorder.add(StepRow(0, 3, 0, 1.0, 2.0, 32, 0.5, 0.1, attempt=8, weather="rain", warmth=1.5))
recorder.add(VisitRow("Bo", 2.0))
recorder.add(VisitRow("Al", 1.0))
run._record.add(recorder.drain())
run._record.info.mood = "merry"
run._record.info.settings["pace"] = "brisk"
copy = labkit.load(run.save("later"))
assert copy.steps.equals(run.steps) and copy._record.frame("visits").who.tolist() == ["Al", "Bo"]
assert copy._record.info.mood == "merry"
"""


def append_to_class(file, name, lines):
    """Add lines after the last field of a class."""
    text = file.read_text("utf-8")
    docstring_end = text.index('"""\n\n', text.index(f"class {name}")) + len('"""\n\n')
    end = text.index("\n\n", docstring_end)
    file.write_text(text[:end] + lines + text[end:], "utf-8")


@pytest.fixture(scope="module")
def later_run(tmp_path_factory):
    """Saved by a copy of labkit in which only the declarations were edited. The script checks its side."""
    folder = tmp_path_factory.mktemp("later")
    record = shutil.copytree(ROOT / "labkit", folder / "labkit") / "record"
    append_to_class(record / "tables.py", "StepRow", NEW_COLUMNS)
    append_to_class(record / "record.py", "RunInfo", '\n    mood: str = "calm"')
    with (record / "tables.py").open("a", encoding="utf-8") as tables:
        tables.write(NEW_TABLE)
    for sample in "run-v1", "run-v2":
        shutil.copytree(DATA / sample, folder / sample)
    with python(LATER_SCRIPT, folder, env=os.environ | {"PYTHONPATH": str(folder)}) as script:
        script.communicate()
    assert script.returncode == 0
    return folder / "later"


def test_a_later_labkits_run_opens_here(later_run):
    run = labkit.load(later_run)
    assert list(run.steps) == [*TABLES["steps"].columns, "attempt", "weather", "warmth"]
    assert run.steps.attempt.tolist() == [7] * 6 + [8]
    assert run.steps.weather.tolist() == ["unheard of"] * 6 + ["rain"]
    expected = pd.DataFrame({"who": ["Al", "Bo"], "time": [1.0, 2.0]})
    pd.testing.assert_frame_equal(run._record.frame("visits"), expected)
    assert run.diagnose().sentence


def test_a_copy_made_here_keeps_all_that_the_later_labkit_saved(later_run, tmp_path):
    copy = labkit.load(later_run).save(tmp_path / "copy")
    index = json.loads((copy / "run.json").read_bytes())
    assert (index["facts"]["mood"], index["facts"]["settings"]["pace"]) == ("merry", "brisk")
    assert index == json.loads((later_run / "run.json").read_bytes())  # and so, every file's checksum


def test_a_copy_keeps_unknown_entries_and_files(tmp_path):
    folder = shutil.copytree(DATA / "run-v2", tmp_path / "later")
    index = read_index(folder)
    name = "checkpoint-00001.safetensors"
    content, index.files[name] = encode_tensors({"x": np.arange(3)}, index.run_id)
    (folder / name).write_bytes(content)
    index.drafts = {"file": name}
    (folder / "run.json").write_bytes(encode_index(index))

    run = labkit.load(folder)
    copy = run.save(tmp_path / "copy")
    saved = read_index(copy)
    assert saved.drafts == {"file": name}
    kept = decode_tensors((copy / name).read_bytes(), saved.run_id, saved.files[name])
    assert kept["x"].tolist() == [0, 1, 2]
    (folder / name).write_bytes(content[:-1])
    with pytest.raises(labkit.DataError, match=f"{name} cannot be read: it is cut short"):
        run.save(tmp_path / "another")


def test_a_column_keeps_the_dtype_with_which_it_was_saved(monkeypatch):
    class NarrowEpochRow(NamedTuple):
        loss: Annotated[Float32, "Too narrow for the values that were saved"]

    monkeypatch.setitem(TABLES, "epochs", table_of(NarrowEpochRow, ("loss",)))
    assert load_run(DATA / "run-v2").frame("epochs").loss.dtype == "float64"


def test_a_table_follows_from_its_row_class():
    class VisitRow(NamedTuple):
        """A row for each visit."""

        who: Annotated[Text, "The visitor"]
        warmth: Annotated[Float32, "In degrees"]
        bags: Annotated[Int64, "How many"] = 2

    table = table_of(VisitRow, ("who",))
    assert table == Table(table.columns, ("who",), "A row for each visit.")
    assert [
        (name, column.dtype, column.default, column.meaning) for name, column in table.columns.items()
    ] == [
        ("who", "text", "", "The visitor"),
        ("warmth", "float32", math.nan, "In degrees"),
        ("bags", "int64", 2, "How many"),
    ]


def test_a_column_needs_a_dtype_and_a_meaning():
    class VisitRow(NamedTuple):
        bags: int

    with pytest.raises(TypeError, match=r"VisitRow\.bags needs a dtype and a meaning"):
        table_of(VisitRow, ())


def test_the_docs_list_every_column():
    assert tables_as_markdown() in (ROOT / "docs/formats.md").read_text("utf-8")
