import csv
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from labkit import DataError
from labkit.data.encoding import MOST_CATEGORIES
from labkit.data.tables import features_of, read_frame, read_table

pytestmark = pytest.mark.untimed

PETS = "age,coat,label\n1,tan,cat\n3,black,dog\n8,tan,dog\n"
PET_FEATURES = [[1, 0, 1], [3, 1, 0], [8, 0, 1]]


@pytest.fixture
def save(tmp_path):
    def save(content, name="table.csv", **dialect):
        with (tmp_path / name).open("w", newline="", encoding="utf-8") as stream:
            if isinstance(content, str):
                stream.write(content)
            else:
                csv.writer(stream, **dialect).writerows(content)
        return tmp_path / name

    return save


@pytest.fixture
def pets(save):
    """The encoding, as it comes back from a run's record."""
    return json.loads(json.dumps(read_table(save(PETS), None).encoding, allow_nan=False))


def with_labels(cells):
    return [["size", "cell", "label"], *([row % 7, cell, "ab"[row % 2]] for row, cell in enumerate(cells))]


def said(samples):
    return " ".join(samples.notes)


@pytest.mark.parametrize(
    ("text", "label"),
    [
        ("a,b,Target\n1,2,u\n3,4,v\n", None),
        ("x,y,label\n1,2,0\n3,4,1\n", None),
        ("a,Na,kind\n1,2,none\n3,4,some\n", "kind"),
        ("1,2,u\n3,4,v\n", -1),
    ],
)
def test_a_clean_table_has_no_notes(save, text, label):
    samples = read_table(save(text), label)
    assert (samples.x.tolist(), samples.notes) == ([[1, 2], [3, 4]], [])


def test_text_is_one_hot_in_its_columns_place(save):
    samples = read_table(save(PETS), None)
    assert (samples.x.tolist(), samples.y.tolist()) == (PET_FEATURES, ["cat", "dog", "dog"])
    assert samples.notes == ["Text becomes one feature for each of its values (one-hot): coat (2 values)."]


@pytest.mark.parametrize("gap", ["", "NA", "n/a", "NULL", "?", "NaN", "None", "#N/A", "-"])
@pytest.mark.parametrize("header", ["a,b,y\n", ""])
def test_a_missing_number_becomes_the_median(save, gap, header):
    samples = read_table(save(f"{header}0,{gap},u\n0,1,v\n0,2,u\n0,90,v\n"), 2)
    assert samples.x[:, 1].tolist() == [2, 1, 2, 90]
    assert "(1 cell with 2)" in said(samples)


def test_missing_text_is_one_value_of_its_own(save):
    samples = read_table(save(with_labels(["?", "none", ""])), None)
    assert samples.x[:, 1:].tolist() == [[1, 0], [0, 1], [1, 0]]
    assert "cell (2 cells)" in said(samples)


@pytest.mark.parametrize(
    "cells",
    [
        [1, 2, "3o"],
        [0, 1, "l", *[0, 1] * 20],
        [1, 2, "inf", 4],
        [1, 2, "1e99", 4],
        [1.5, 2.5, *["unknown"] * 10, *range(30)],
        [1, 2, "$3", "$4", "$5"],
    ],
)
def test_a_stray_word_among_numbers_is_refused_by_its_line(save, cells):
    with pytest.raises(DataError, match="line 4, column cell: "):
        read_table(save(with_labels(cells)), None)


def test_text_that_looks_the_same_is_one_value(save):
    cells = ["né e", "né\N{NO-BREAK SPACE}e", "ne\N{COMBINING ACUTE ACCENT}  e"]
    assert read_table(save(with_labels(cells)), None).x[:, 1:].tolist() == [[1]] * 3


def test_a_header_may_have_years(save):
    assert read_table(save("a,2019,y\n1,2,y\n3,4,n\n"), None).x.tolist() == [[1, 2], [3, 4]]


def test_a_scale_that_ends_in_a_word_is_text(save):
    assert read_table(save(with_labels([2, 3, 4, "more"] * 5)), None).x.shape == (20, 1 + 4)


@pytest.mark.parametrize(
    "cells",
    [
        [f"Person {row}" for row in range(30)],
        [f"T/{row}" if row % 4 == 0 else row for row in range(40)],
        [f"town {row}" for row in range(MOST_CATEGORIES + 1)] * 3,
        [""] * 5,
    ],
    ids=["names", "tickets", "too many", "empty"],
)
def test_a_column_with_nothing_to_learn_from_is_left_out_with_a_note(save, cells):
    samples = read_table(save(with_labels(cells)), None)
    assert samples.x.shape == (len(cells), 1)
    assert samples.notes[0].startswith("Left out")
    assert ": cell" in samples.notes[0]


def test_an_id_of_numbers_is_kept_with_a_note(save):
    samples = read_table(save([["GuestId", "y"], *([row, row % 2] for row in range(20))]), None)
    assert samples.x.shape == (20, 1)
    assert "GuestId" in said(samples)


@pytest.mark.parametrize(
    ("text", "label", "message"),
    [
        ("a,b,class\n1,u,\n2,v,\n", None, "column class is empty"),
        ("a,b,kind\n1,u,NA\n2,v,NA\n", "kind", "column kind is empty"),
        ("a,b,kind\n1,u,\n2,v,\n", -1, "column kind is empty"),
        ("a,b,kind\n1,0.5,\n2,1.5,\n", None, "column kind is empty"),
        ("1,,u\n2,,v\n", 1, "column 2 is empty"),
        ("a,y\n1,0\n2,NA\n3,1\n", None, "line 3: column y has no label"),
        ("a,b,c\n" + "p,q,r\ns,t,u\n" * 3, None, "not clear which column"),
        ("p,1,r\ns,2,u\n", "kind", "no header to find 'kind' in"),
        ("a,y\n,u\n,v\n", None, "no features. Left out, as empty: a"),
    ],
)
def test_labels_that_are_absent_or_unclear_are_refused(save, text, label, message):
    with pytest.raises(DataError, match=message):
        read_table(save(text), label)


def test_a_guess_at_the_labels_is_said_and_passes_over_names_and_ages(save):
    rows = [[20 + row, f"Person {row}", "mf"[row % 2], row % 3] for row in range(30)]
    samples = read_table(save([["age", "name", "sex", "grade"], *rows]), None)
    assert samples.y.tolist() == [0, 1, 2] * 10
    assert samples.notes[0].startswith("Column grade is taken as the labels")


@pytest.mark.parametrize("separator", ",;|\t")
@pytest.mark.parametrize("inside", ",;|\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC, csv.QUOTE_MINIMAL])
@pytest.mark.parametrize("header", [[], [["size", "cut", "y"]]])
def test_a_separator_inside_a_cell_is_part_of_it(save, separator, inside, quoting, header):
    labels = [f"old{inside} tall", f"new{inside} low"] * 2
    rows = [[row + 0.5, "pq"[row % 2], label] for row, label in enumerate(labels)]
    samples = read_table(save(header + rows, delimiter=separator, quoting=quoting), 2)
    assert (samples.x[:2].tolist(), samples.y.tolist()) == ([[0.5, 1, 0], [1.5, 0, 1]], labels)


def test_a_table_of_only_text_is_the_same_with_a_header_or_without(save):
    rows = [["ep"[row % 2], "xyb"[row % 3], "?ty"[row % 3]] for row in range(12)]
    bare = read_table(save(rows), 0)
    header = ["safe", "cap", "root"]
    for named in [header, *rows], [header, *rows[:6], header, *rows[6:]]:
        samples = read_table(save(named), 0)
        assert samples.x.tolist() == bare.x.tolist()
        assert samples.notes[0] == "Line 1 is taken as the columns' names."
    assert bare.x.shape == (12, 6)
    assert bare.notes[0].startswith("Line 1 is taken as a sample")


def test_a_typo_in_the_first_sample_does_not_make_it_a_header(save):
    with pytest.raises(DataError, match="line 1, column 2: '2o'"):
        read_table(save("1,2o,u\n3,4,v\n5,6,u\n"), None)


def test_notes_stay_few_and_short_for_a_wide_table(save):
    header = [f"{column} {'long ' * 40}" for column in range(300)]
    rows = [[["p", 1, ""], ["q", "", ""], ["", 3, ""]][row] * 100 + ["uvu"[row]] for row in range(3)]
    notes = read_table(save([[*header, "y"], *rows]), None).notes
    assert len(notes) == 4
    assert max(map(len, notes)) < 400


@pytest.mark.parametrize(
    "text",
    [
        "Label,COAT,age\ndog,tan,8\ncat,black,1\n",
        "8,tan,dog\n1,black,cat\n",
        "age,coat,kind\n8,TAN,dog.\n1,black,cat.\n",
    ],
)
def test_a_validation_table_is_encoded_as_the_training_table(save, pets, text):
    samples = read_table(save(text), None, like=pets)
    assert (samples.x.tolist(), samples.y.tolist()) == ([[8, 0, 1], [1, 1, 0]], ["dog", "cat"])
    assert samples.encoding == pets


def test_what_is_new_in_a_validation_table_is_noted(save, pets):
    samples = read_table(save("age,coat,vet,label\n,grey,Ann,cat\n50,,Bo,fox\n"), None, like=pets)
    assert samples.x.tolist() == [[3, 0, 0], [50, 0, 0]]
    for part in "vet", "age (1 cell with 3)", "coat (2 cells, such as 'grey')", "'fox'":
        assert part in said(samples)


def test_a_validation_table_needs_labels(save, pets):
    with pytest.raises(DataError, match="but not the training table's label"):
        read_table(save("age,coat\n1,tan\n"), None, like=pets)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "table",
    [
        "coat,age\nblack,3\n",
        "age,coat,label\n3,black,\n",
        "3,black\n",
        "3,black,dog",
        pd.DataFrame({"coat": ["black"], "label": [None], "age": [3.0]}),
        pd.DataFrame([[3, "black"]]),
        [{"coat": "black", "age": 3}],
        [[3, "black"]],
        np.array([["3", "black"]]),
    ],
    ids=repr,
)
def test_new_samples_in_any_form_give_the_same_features(save, pets, table):
    x = features_of(save(table) if isinstance(table, str) else table, pets)
    assert (x.tolist(), x.dtype) == ([[3, 1, 0]], np.float32)


def test_new_samples_warn_of_what_was_filled(pets):
    with pytest.warns(UserWarning, match="1 cell with 3"):
        assert features_of([[None, "tan"]], pets).tolist() == [[3, 0, 1]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([[3, 1, 0]], "has 3 columns, but needs 2, in the training table's order: age, coat"),
        ([[3, "tan"], [4]], "row 1: it has 1 values"),
        ([["old", "tan"]], "row 0, column 1: 'old' is not a number"),
        ([{"age": 3}], "but not the training table's coat"),
        ([3, "tan"], "One sample is a list of one row"),
        ([], "Give the samples as"),
        (np.zeros((2, 2, 2)), "Give the samples as"),
        (pd.DataFrame(), "is empty"),
        ("no such table.csv", "cannot be read"),
    ],
)
def test_new_samples_that_do_not_fit_are_refused(pets, table, message):
    with pytest.raises(DataError, match=message):
        features_of(table, pets)


def test_new_samples_keep_the_training_tables_decimal_mark(save):
    encoding = read_table(save("mass;y\n1.200;u\n2,5;v\n"), None).encoding
    assert features_of(save("mass\n1.200\n"), encoding).tolist() == [[1200]]
    assert features_of([[1.125]], encoding).tolist() == [[1.125]]
    with pytest.raises(DataError, match="line 1: it has 1 values"):
        features_of(save("mass\n1,5\n2,5\n"), encoding)


def test_a_frame_is_read_as_its_file_is(tmp_path):
    frame = pd.DataFrame(
        {
            "mass": [1.125, np.nan, 2.375],
            "legs": pd.array([4, 2, None], "Int64"),
            "coat": pd.Categorical(["tan", None, "black"]),
            "tame": [True, False, True],
            "kind": [0, 1, 0],
        }
    )
    frame.to_csv(tmp_path / "frame.csv", index=False)
    from_frame, from_file = read_frame(frame, "kind"), read_table(tmp_path / "frame.csv", "kind")
    assert from_frame.x.tolist() == from_file.x.tolist()
    assert (from_frame.y.tolist(), from_frame.notes) == ([0, 1, 0], from_file.notes)
    assert read_frame(frame.iloc[:, ::-1], None, like=from_file.encoding).x.tolist() == from_file.x.tolist()
    with pytest.raises(DataError, match="row 1: column coat has no label"):
        read_frame(frame, "coat")


def test_reading_tables_does_not_import_pandas():
    code = "import sys, labkit.data.tables; assert 'pandas' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
