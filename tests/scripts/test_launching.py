"""What a script finds around it, and what `torchrun` refuses."""

import json
import os
import sys

import pytest

import labkit
from labkit.cli import main

pytestmark = pytest.mark.untimed

SHOW = """
import json, os, sys
import atexit, pickle, beside
class Own: pass
atexit.register(lambda: pickle.dumps(Own()))
left_open = open(f"written{os.environ['RANK']}.txt", "w")
left_open.write("kept")
print(json.dumps({"argv": sys.argv, "name": __name__, "beside": beside.VALUE, "env": dict(os.environ),
                  "has_torch": "torch" in sys.modules}))
print("né\\r100%", end="", file=sys.stderr)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    folder = tmp_path / "my códe"
    folder.mkdir()
    (folder / "beside.py").write_text("VALUE = 7")
    (folder / "show.py").write_text(SHOW, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return folder / "show.py"


def shown(run):
    lines = sorted(line for line in run.output.splitlines() if "{" in line)
    return [json.loads(line.partition(": ")[2]) for line in lines]


def test_a_script_gets_torchruns_surroundings(script, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_VARIABLE", "mine")
    run = labkit.torchrun("my códe/show.py", "--lr", 0.5, "a b", workers=3, env={"TOKEN": "s3cret"}).wait()
    ranks = shown(run)
    for rank, seen in enumerate(ranks):
        assert seen["argv"] == [str(script), "--lr", "0.5", "a b"]
        assert (seen["name"], seen["beside"], seen["has_torch"]) == ("__main__", 7, False)
        expected = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 3, "LOCAL_WORLD_SIZE": 3, "GROUP_RANK": 0}
        expected |= {"OMP_NUM_THREADS": 1, "MY_VARIABLE": "mine", "TOKEN": "s3cret"}
        expected |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": ranks[0]["env"]["MASTER_PORT"]}
        assert {name: seen["env"][name] for name in expected} == {n: str(x) for n, x in expected.items()}
        assert not [name for name in seen["env"] if name.startswith("MALLOC_")]  # either would slow it
        assert (tmp_path / f"written{rank}.txt").read_text() == "kept"
        assert f"[rank{rank}]: 100%\n" in run.output
    assert len(ranks) == 3
    assert "Error" not in run.output
    assert "s3cret" not in (run.path / "run.json").read_text()
    assert run.diagnose().bottleneck is None


def test_the_command_takes_torchruns_flags_and_leaves_the_scripts_alone(script, monkeypatch, capfd):
    monkeypatch.chdir(script.parent)
    theirs = ["--nnodes=1:1", "--rdzv_backend", "c10d", "--master-port", "29517", "--max_restarts", "4", "-m"]
    assert main(["torchrun", *theirs, "show", "--name", "x", "--help"]) == 0
    seen = json.loads(capfd.readouterr().out)
    assert seen["argv"][1:] == ["--name", "x", "--help"]
    names = ["WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_MAX_RESTARTS", "OMP_NUM_THREADS"]
    assert [seen["env"].get(name) for name in names] == ["1", "29517", "4", None]


def test_a_function_gets_its_arguments_and_gives_its_results():
    run = labkit.torchrun(lambda base, words: (base + int(os.environ["RANK"]), words), 10, ["a"]).wait()
    assert run.results == [(10, ["a"]), (11, ["a"])]


def test_a_script_with_no_steps_stops_at_once(tmp_path):
    run = labkit.torchrun(lambda: sys.modules["time"].sleep(600))
    run.stop()
    assert run.wait(60).status == "stopped"


@pytest.mark.parametrize(
    ("arguments", "settings", "words"),
    [
        (["gone.py"], {}, "There is no script .*gone.py"),
        (["show.py --epochs 3"], {}, "one by one"),
        (["--nproc-per-node", "2", "show.py"], {}, "workers=4"),
        (["show.py", ["--epochs", "3"]], {}, "one by one"),
        ([7], {}, "path of a script, or a function"),
        (["show.py"], {"cluster": labkit.VirtualCluster()}, "what_if"),
        (["show.py"], {"backend": "gloo"}, "the one that it names"),
        (["show.py"], {"algorithm": "ring"}, 'need backend="labkit"'),
        (["show.py"], {"algorithm": "rnig", "backend": "labkit"}, "Did you mean 'ring'"),
        (["show.py"], {"device": "gpu"}, "chooses its own device"),
        (["show.py"], {"max_restarts": 1}, "Did you mean 'restarts'"),
        (["show.py"], {"nproc_per_node": 2}, "Did you mean 'workers'"),
        (["show.py"], {"lr": 0.1}, "no setting 'lr'"),
        (["show.py"], {"stragglers": [{"rank": 2, "delay": 1}]}, "no worker 2"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(arguments, settings, words, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    with pytest.raises(labkit.ConfigError, match=words):
        labkit.torchrun(*arguments, **settings)


@pytest.mark.parametrize("flag", ["--nnodes=1:4", "--nnodes=2", "--node-rank=1", "--nproc-per-node=many"])
def test_the_command_refuses_what_it_cannot_do_by_name(flag, script, capsys):
    assert main(["torchrun", flag, str(script)]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err
