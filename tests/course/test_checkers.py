import sys

import nbformat
import pytest
from answers import RIGHT, WRONG
from lessons import SOLUTIONS, WORKED, answer_cells, edited, grade, release

import labkit
from labkit.course.grading import CHECKERS
from labkit.course.trial import WrongAnswer

pytestmark = pytest.mark.untimed


def numbered(answers):
    return [f"{answer[0]}-{number}" for number, answer in enumerate(answers)]


def test_every_exercise_has_a_checker_and_several_wrong_answers():
    assert WORKED.keys() == CHECKERS.keys()
    assert [name for name in WORKED if sum(wrong[0] == name for wrong in WRONG) < 3] == []


@pytest.mark.parametrize(("exercise", "old", "new", "says"), WRONG, ids=numbered(WRONG))
def test_a_wrong_answer_is_told_what_was_tried_and_where_to_look(exercise, old, new, says):
    with pytest.raises(WrongAnswer) as caught:
        grade(exercise, edited(exercise, old, new))
    lines = caught.value._render_traceback_()
    assert {"Tried:", "Expected:", "Got:", "Look:"} <= {line.split(" ")[0] for line in lines}
    assert says in str(caught.value)


@pytest.mark.parametrize(("exercise", "old", "new"), RIGHT, ids=numbered(RIGHT))
def test_another_right_answer_passes(exercise, old, new, capsys):
    grade(exercise, edited(exercise, old, new))
    assert capsys.readouterr().out.endswith("Right.\n")


@pytest.mark.long
@pytest.mark.parametrize("exercise", WORKED)
def test_a_worked_solution_passes_whatever_is_drawn(exercise, capsys):
    for seed in range(12):
        grade(exercise, WORKED[exercise], seed)
    assert capsys.readouterr().out.count("Right.") == 12


def test_an_empty_answer_only_gets_a_reminder(capsys):
    empty = answer_cells(map(release["for_students"], SOLUTIONS))
    for exercise, source in empty.items():
        grade(exercise, source)
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Not answered yet")) == ("", len(CHECKERS))


def test_a_right_answer_that_warns_leaves_stderr_empty_and_so_keeps_its_marks(capsys):
    def speedup(ratio):
        print("UserWarning: this is how a warning is shown", file=sys.stderr)
        return 2 * ratio / (1 + ratio)

    labkit.grade("speedup", speedup)
    printed = capsys.readouterr()
    assert printed.err == ""
    assert printed.out.startswith("UserWarning")
    assert printed.out.endswith("Right.\n")


def test_the_inputs_differ_from_one_check_to_the_next():
    def complaint(seed):
        with pytest.raises(WrongAnswer) as caught:
            labkit.grade("best-interval", lambda *_: 0, seed=seed)
        return str(caught.value)

    assert complaint(1) == complaint(1)
    assert len({complaint(None) for _ in range(5)}) > 1


def test_each_test_cell_is_one_call_of_its_checker():
    cells = [cell for path in SOLUTIONS for cell in nbformat.read(path, 4).cells]
    graded = [cell for cell in cells if cell.metadata.get("nbgrader", {}).get("grade")]
    assert [cell.source.split(",")[0] for cell in graded] == [f'labkit.grade("{name}"' for name in WORKED]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("rign", len), "Did you mean 'ring'"),
        (("split-mlp", len), "2 functions"),
        (("ring", 2), "1 function"),
    ],
)
def test_a_bad_call(arguments, says):
    with pytest.raises(labkit.ConfigError, match=says):
        labkit.grade(*arguments)
