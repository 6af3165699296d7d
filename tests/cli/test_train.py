import json
import os
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import labkit
from labkit import cli
from labkit.config.settings import Config

ALEXNET = "--dataset dummy --kvstore dist_async --gpus=0 --model alexnet --batch-size 128 --lr 0.01 --mom 0.9 --wd 0.0005 -n 4 -s 1"  # noqa: E501
VGG = "--data-train=train.rec --data-val=val.rec --network=vgg --num-layers=16 --kv-store=dist_sync --gpus=0,1,2,3 --disp-batch=10 --top-k=5 --batch-size=128 --dtype=float32"  # noqa: E501


@pytest.fixture
def parse(monkeypatch):
    monkeypatch.setattr(cli.train, "main", cli.train.to_settings)
    return lambda line: {name: x for name, x in cli.main(["train", *line.split()]).items() if x is not None}


def saved_run(output):
    return labkit.load(re.search("saved in (.*)", output)[1].strip())


def test_off_a_terminal_it_prints_speedometer_lines(capsys, tmp_path):
    line = "train --epochs 2 --disp-batches 10 --straggler rank=1,delay=0.001"
    assert cli.main([*line.split(), "--trace", str(tmp_path / "trace.json")]) == 0
    output = capsys.readouterr().out
    run = saved_run(output)
    lines = re.findall(
        r"^Node\[1] Epoch\[(\d)] Batch \[(.*)]\tSpeed: [\d.]+ samples/sec\tloss=[\d.]+$", output, re.M
    )
    assert lines == [(epoch, batches) for epoch in "01" for batches in ("0-10", "10-20", "20-23")]
    assert f"Epoch[1] Validation-accuracy={run.accuracy:.6f}" in output
    assert "batch: local 32, global 64" in output
    assert run.config.stragglers[0].delay == 0.001
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]


@pytest.mark.skipif(os.name == "nt", reason="Windows has no pseudo-terminals of this kind")
def test_on_a_terminal_it_draws_a_progress_bar():
    import termios

    ours, theirs = os.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    command = [sys.executable, "-m", "labkit", "train", "--virtual", "--epochs", "2"]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as training:
        os.close(theirs)
        with suppress(OSError):  # which is how Linux ends a terminal's output
            while piece := os.read(ours, 4096):  # as it comes, because a Mac's terminal holds little
                screen += piece
    os.close(ours)
    assert training.returncode == 0
    assert b"100%|" in screen
    assert b"Speed:" not in screen


def test_a_name_that_the_outputs_code_page_lacks_is_escaped(tmp_path):
    command = [sys.executable, "-m", "labkit", "train", "--virtual", "--steps", "3", "--name", "Zoë-λ"]
    as_on_windows = {"PYTHONIOENCODING": "cp1252", "LABKIT_RUNS": str(tmp_path)}
    output = subprocess.check_output(command, env=os.environ | as_on_windows, encoding="cp1252")
    assert r"Zoë-\u03bb" in output
    assert labkit.load(tmp_path / "Zoë-λ").status == "finished"


def test_mxnets_example_lines_translate(parse):
    assert parse(ALEXNET) == {
        "dataset": "dummy", "kvstore": "dist_async", "model": "alexnet", "device": "gpu", "workers": 4,
        "servers": 1, "global_batch_size": 512, "lr": 0.01, "momentum": 0.9, "wd": 0.0005,
    }  # fmt: skip
    assert parse(VGG) == {
        "dataset": "train.rec", "validation": "val.rec", "model": "vgg16", "kvstore": "dist_device_sync",
        "device": "gpu", "workers": 4, "global_batch_size": 128, "top_k": 5, "dtype": "float32",
    }  # fmt: skip
    for name in ("local", "device", "nccl", "horovod", "dist_sync_allreduce"):
        assert parse(f"--kv-store {name}") == {"kvstore": "allreduce"}
    assert parse("--kv-store dist_sync_device") == {"kvstore": "dist_device_sync"}
    assert parse("--kv-store dist_sync_mpi") == {"kvstore": "allreduce", "transport": "mpi"}
    assert parse("--gc-type 2bit --gc-threshold 0.5") == {"compression": {"type": "2bit", "threshold": 0.5}}


def test_machines_times_gpus_are_workers_summed_within_each_host(capsys):
    assert cli.main(f"train {VGG} -n 2 --virtual gpu=k80 --profile --steps 2".split()) == 0
    run = saved_run(capsys.readouterr().out)
    assert (run.config.workers, run.config.global_batch_size, run.config.batch_size) == (8, 256, 32)
    assert set(run.spans.query("phase == 'push'")["rank"]) == {0, 4}


def test_every_setting_has_a_flag(capsys):
    with pytest.raises(SystemExit):
        cli.main(["train", "--help"])
    flagged = {flag.replace("-", "_") for flag in re.findall(r"--([\w-]+)", capsys.readouterr().out)}
    assert set(Config.model_fields) - flagged == {"loss", "forward", "collate", "callbacks"}  # all code


def test_a_flag_is_read_by_its_settings_type(parse):
    line = (
        "--label 2 --lr 1e-2 --lr-epochs 1,2.5 --rank-order 1,0 --no-colocate --priority --name 7 --steps 3"
    )
    assert parse(line) == {
        "label": 2, "lr": 0.01, "lr_epochs": [1, 2.5], "rank_order": [1, 0], "colocate": False,
        "priority": True, "name": "7", "steps": 3,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("--kv-store horovd", 2, "Did you mean 'horovod'"),
        ("--workers 2 -n 2", 2, "--workers cannot be combined"),
        ("--gpus 0,0", 2, "distinct numbers"),
        ("--dataset no/such/folder", 2, "does not exist"),
        ("--virtual bandwidth=10", 2, "have its unit"),
        ("--straggler rank=0", 2, "needs delay="),
        ("--virtual --lr 1e9", 1, "is NaN or infinite"),
    ],
)
def test_errors_are_a_sentence_and_an_exit_code(capsys, line, code, message):
    assert cli.main(["train", *line.split()]) == code
    assert message in capsys.readouterr().err.splitlines()[0]
