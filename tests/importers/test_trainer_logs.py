"""Hugging Face's Trainer: 40 steps of 16 samples in 20 s, over two epochs."""

import json
import math

import pytest

import labkit

pytestmark = pytest.mark.untimed

CLOSING = {"train_runtime": 20.0, "train_samples_per_second": 32.0, "train_steps_per_second": 2.0}


def history(last=40, **closing):
    rows = []
    for step in range(10, last + 1, 10):
        place = {"epoch": step / 20, "step": step}
        rows.append({"loss": 5 - step / 10, "grad_norm": math.nan, "learning_rate": 1e-5} | place)
        if step % 20 == 0:
            rows.append({"eval_loss": 60 / step, "eval_accuracy": step / 50, "eval_runtime": 0.5} | place)
    return [*rows, closing | place] if closing else rows


def save(folder, rows):
    folder.mkdir(exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps({"log_history": rows, "max_steps": 40}, indent=2))
    return folder


def notes(run):
    return " ".join(run.diagnose().notes)


def check_whole_run(run):
    assert (run.throughput, run.accuracy, run.steps.loss.tolist()) == (32, 0.8, [4, 3, 2, 1])
    assert run.epochs[["epoch", "time", "loss"]].to_numpy().tolist() == [[0, 10, 3.5], [1, 20, 1.5]]
    assert run.metrics.query("name == 'validation_loss'").value.tolist() == [3, 1.5]


def test_the_state_of_a_finished_run(tmp_path):
    save(tmp_path, history(**CLOSING, train_loss=2.5))
    save(tmp_path / "checkpoint-20", history(20))
    (tmp_path / "train.log").write_text("{'loss': 4.0, 'epoch': 0.5}\n")
    run = labkit.load(tmp_path)
    check_whole_run(run)
    assert run.steps.step.tolist() == [10, 20, 30, 40]


@pytest.mark.parametrize("number", [float, str])
def test_the_printed_rows_give_the_same(load_log, number):
    rows = [{key: number(x) for key, x in row.items() if key != "step"} for row in history(**CLOSING)]
    lines = [f" 50%|#####     | 20/40 [00:10<00:10]\r\x1b[A{row}" for row in rows]
    check_whole_run(load_log(*lines))
    check_whole_run(load_log(*lines[:5], "Resuming", *lines[3:]))


def test_the_latest_checkpoint_gives_losses_and_no_speed(tmp_path):
    save(tmp_path / "checkpoint-9", history(10))
    save(tmp_path / "checkpoint-30", history(30))
    run = labkit.load(tmp_path)
    assert (run.steps.loss.tolist(), run.accuracy) == ([4, 3, 2], 0.4)
    assert math.isnan(run.throughput)
    assert "no times" in run.diagnose().sentence
    throughput, loss, *_ = run.plot().axes
    assert (len(throughput.lines[0].get_xdata()), loss.get_xlabel()) == (0, "batches")


def test_rows_that_have_their_own_time(tmp_path):
    rows = [row | {"train_runtime": row["step"] / 4} for row in history() if "loss" in row]
    assert labkit.load(save(tmp_path, rows)).diagnose().sentence.startswith("A step takes 250 ms.")


def test_a_run_that_stopped_early_is_not_credited_with_all_that_was_planned(tmp_path):
    rows = history(20, train_runtime=10.0, train_samples_per_second=64.0, train_steps_per_second=4.0)
    assert labkit.load(save(tmp_path, rows)).throughput == 32


def test_the_time_of_a_resumed_run_is_not_believed(tmp_path):
    run = labkit.load(save(tmp_path, history(**CLOSING, train_loss=0.75)))
    assert math.isnan(run.throughput)
    assert "as after a resume" in notes(run)


def test_an_old_trainers_samples_are_steps(tmp_path):
    run = labkit.load(save(tmp_path, history(train_runtime=20.0, train_samples_per_second=2.0)))
    assert math.isnan(run.throughput)
    assert run.diagnose().sentence.startswith("A step takes 500 ms.")


def test_a_run_with_only_a_closing_row(tmp_path):
    run = labkit.load(save(tmp_path, history(**CLOSING, train_loss=2.5)[-1:]))
    assert (run.throughput, run.steps.loss.tolist()) == (32, [2.5])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"log_history": [\n{"loss": 1', "line 2, column 11: this is not JSON, or is cut off"),
        ('{"log_history": 3}', "should be a list"),
        ('{"log_history": []}', "has no steps or scores"),
        ('{"log_history": [{"loss": 1, "step": NaN}]}', "step and epoch should be"),
    ],
)
def test_a_bad_state_is_refused_by_name(load_log, text, message):
    with pytest.raises(labkit.DataError, match=message):
        load_log(text, name="trainer_state.json", end="")


def test_a_high_loss_at_the_first_step_is_no_sign_of_a_resume(tmp_path):
    first = {"loss": 20.0, "epoch": 0.05, "step": 1}
    assert labkit.load(
        save(tmp_path, [first, *history(**CLOSING, train_loss=2.9)])
    ).throughput == pytest.approx(32)
