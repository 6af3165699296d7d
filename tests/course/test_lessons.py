import json

import pytest

import labkit
from labkit.course.mysteries import _fault

pytestmark = pytest.mark.untimed


def test_a_mysterys_times_give_the_answer_and_its_index_does_not():
    indexes, causes = [], set()
    for seed in {str(_fault(seed).answer): seed for seed in range(100)}.values():  # one for each answer
        run = labkit.mystery(seed)
        diagnosis = run.diagnose()
        assert (diagnosis.bottleneck, diagnosis.rank) == _fault(seed).answer
        causes.add(diagnosis.bottleneck)
        index = json.loads((run.path / "run.json").read_text())
        assert {file.name for file in run.path.iterdir()} == {"run.json", *index["parts"]}
        info, settings = index["facts"], index["facts"]["settings"]
        del info["id"], info["name"], info["created"], settings["name"], settings["seed"]
        del index["checksum"], index["files"], index["words"]  # these follow from the rows
        indexes.append(index)
    assert len(causes) == 5
    assert all(index == indexes[0] for index in indexes)
    assert "not given" in repr(run)
    assert run.what_if().throughput == pytest.approx(run.throughput, rel=0.15)


@pytest.mark.parametrize("seed", [-1, "one", 1.5, None])
def test_a_bad_seed(seed):
    with pytest.raises(labkit.ConfigError, match="whole number"):
        labkit.mystery(seed)


def test_an_exercise_excuses_only_a_missing_answer(capsys):
    with labkit.exercise():
        raise NotImplementedError
    with pytest.raises(AssertionError, match="wrong"), labkit.exercise():
        raise AssertionError("wrong")
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("Not answered yet")) == ("", 1)
