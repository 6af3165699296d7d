"""The dashboard's logic, by setting its widgets from Python."""

import html
import io
import re

import pytest
from helpers import VIRTUAL, distance, more_steps, python, until
from PIL import Image

import labkit
from labkit.ui.presets import PRESETS


@pytest.fixture
def lab():
    yield (lab := labkit.Lab(model="mlp", cluster=VIRTUAL))
    lab.stop()
    for run in lab.runs:
        until(lambda run=run: run.status not in ("queued", "running"))


def choose(lab, **values):
    for name, value in values.items():
        lab._controls.widgets[name].value = value


def legend(lab):
    with lab._showing:
        return [text.get_text() for text in lab._plots._figure.figure.legends[0].texts]


def python_line(lab):
    return html.unescape(re.sub("</?code>", "", lab._python.value))


def test_controls_steer_the_run_and_each_change_is_marked(lab):
    run = lab.start()
    more_steps(run, 2)
    choose(lab, lr=0.1, batch_size=8, slow_by=5)
    until(lambda: len(run.changes) == 3)
    assert run.changes.setting.tolist() == ["lr", "batch_size", "stragglers"]
    assert lab._toolbar.batch.value == "batch: local <b>8</b>, global <b>16</b>"
    lab._toolbar.stop.click()
    run.wait()
    texts = [text.get_text() for text in run.plot().axes[0].texts]
    assert ", ".join(texts) == "lr 0.1, batch 8, slow 0"


def test_a_new_kvstore_starts_a_new_run_over_the_old_one(lab):
    more_steps(first := lab.start(), 2)
    choose(lab, kvstore="allreduce")
    more_steps(lab.run, 2)
    assert (first.status, lab.run.config.kvstore) == ("stopped", "allreduce")
    lab._draw()
    assert legend(lab) == ["dist_sync, 2 workers, virtual", "allreduce, 2 workers, virtual"]
    assert lab._controls.widgets["servers"].disabled


def test_a_picture_that_stays_is_exact_and_a_fleeting_one_is_quick(lab):
    def shown():
        with lab._showing:
            return lab._plots.image.format, Image.open(io.BytesIO(lab._plots.image.value)).format

    more_steps(lab.start(), 2)
    until(lambda: shown() == ("jpeg", "JPEG"))
    lab._plots._pause.value = True
    assert shown() == ("png", "PNG")
    lab._plots._pause.value = False
    lab.stop()
    until(lambda: shown() == ("png", "PNG"))


def test_a_live_axis_shrinks_only_when_mostly_empty_and_fits_again_at_the_end(lab):
    more_steps(run := lab.start(), 30)
    with lab._showing:
        lab._draw()
        speed = lab._plots._figure.figure.axes[0]
        speed.set_ylim(0, roomy := 2.5 * speed.dataLim.y1)
        lab._draw()
        assert speed.get_ylim() == (0, roomy)
        speed.set_ylim(0, 10 * roomy)
        lab._draw()
        assert speed.get_ylim()[1] < roomy
    lab.stop()
    run.wait()
    until(lambda: speed.get_ylim() == run.plot().axes[0].get_ylim())


def test_python_does_not_end_in_the_middle_of_a_frame(tmp_path):
    script = """
import threading, time, labkit
lab, drawing = labkit.Lab(model="mlp", steps=2, cluster=labkit.VirtualCluster()), threading.Event()
def slowly(records):
    print("began", flush=True)
    drawing.set()
    time.sleep(2)
    print("ended", flush=True)
lab._plots.show = slowly
lab.start().wait()
drawing.wait()
"""
    with python(script, tmp_path) as process:
        assert process.communicate()[0].split()[-1] == "ended"
    assert process.returncode == 0


def test_the_presets_menu_can_go_back_to_its_title(lab):
    lab._toolbar.preset.value = "one busy server"
    lab._toolbar.preset.index = 0
    assert lab._toolbar.preset.label == "presets"


def test_errors_appear_in_place(lab):
    choose(lab, workers=8, batch_size=512)
    lab._toolbar.start.click()
    assert "exceeds the 1438 training samples" in lab._message.value
    assert lab.runs == []
    lab = labkit.Lab(model="mlp", lr=1e9, cluster=VIRTUAL)
    lab._toolbar.start.click()
    until(lambda: "is NaN or infinite" in lab._message.value, 60)
    assert "Traceback" not in lab._message.value


def test_virtual_controls_reach_the_run_and_real_ones_warn_of_too_few_cores(lab):
    choose(lab, network="1gbe", gpu="k80", model="vgg16 profile", workers=70)
    assert lab._message.value == ""
    choose(lab, clock="real", workers=4000)
    assert "4001 ranks share" in lab._message.value
    choose(lab, clock="virtual", workers=4)
    more_steps(lab.start(), 1)
    assert "k80 on 1gbe" in repr(lab.run)


def test_settings_without_a_control_and_objects_pass_through():
    model, slow = labkit.nn.mlp(hidden=(7,)), [labkit.Straggler(rank=1, factor=2)]
    lab = labkit.Lab(model=model, stragglers=slow, global_batch_size=51, lr=lambda e: 0.5, steps=2, seed=3)
    run = lab.start().wait()
    assert (run.config.seed, run.config.global_batch_size, list(run.config.stragglers)) == (3, 51, slow)
    assert (set(run.steps.lr), run.weights["dense1.bias"].shape) == ({0.5}, (7,))


def test_the_verdict_follows_a_straggler_and_evidence_is_drawn_on_request(lab):
    more_steps(lab.start(), 2)
    choose(lab, slow_rank=1, slow_by=20)
    until(lambda: "<b>Straggler:</b> Rank 1 is last" in lab._verdict.line.value, 60)
    assert not lab._verdict._charts.value
    lab._panels.selected_index = 1
    assert bytes(lab._verdict._charts.value).startswith(b"\x89PNG")


def test_saved_runs_are_listed_reopened_and_compared(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("LABKIT_RUNS", str(tmp_path))
    runs = [labkit.train(name=name, workers=n, steps=8, cluster=VIRTUAL) for n, name in [(2, "a"), (3, "b")]]
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/run.json").write_text("{")
    saved, lab._panels.selected_index = lab._saved, 2
    assert [label[:12] for label, _ in saved._list.options] == ["b: dist_sync", "a: dist_sync"]
    saved._compare.click()
    assert "two or more" in lab._message.value
    saved._list.value = [run.path for run in runs]
    saved._compare.click()
    assert "workers 3 (was 2)" in saved._result.value
    saved._open.click()
    assert legend(lab) == ["a", "b"]
    assert lab._verdict.line.value


def test_the_python_line_repeats_a_stopped_run(lab):
    choose(lab, kvstore="zero", workers=3, lr=0.0512, slow_rank=1, slow_by=3, network="1gbe")
    more_steps(run := lab.start(), 5)
    lab.stop()
    until(lambda: "steps=" in python_line(lab))
    again = eval(python_line(lab))
    assert "lr=0.051," in python_line(lab)
    assert (distance(run, again), again.throughput) == (0, run.throughput)


def test_the_python_line_follows_steering(lab):
    more_steps(lab.start(), 2)
    choose(lab, batch_size=8, workers=5)
    assert (
        python_line(lab) == "labkit.train(batch_size=8, max_seconds=300.0, cluster=labkit.VirtualCluster())"
    )


def test_the_timeline_can_be_paused_scrubbed_and_zoomed(lab):
    plots = lab._plots
    more_steps(run := lab.start(), 30)
    until(lambda: plots._step.value > 10)
    assert not plots._pause.value
    plots._zoom.value = 1
    with lab._showing:
        plots._figure.timeline._width *= 1.3  # as the steadied scale of a live run may be
        plots._step.value = 7
    more_steps(run, 20)
    lab._draw()
    assert (plots._pause.value, plots._step.value) == (True, 7)
    step = run.steps.query("step == 7")
    with lab._showing:
        assert plots._figure.lower.get_xlim()[1] == pytest.approx(1e3 * (step.end - step.start).max())
    plots._pause.value = False
    assert plots._step.value > 25


@pytest.mark.parametrize(
    ("name", "bottleneck", "remedy"),
    [
        ("one busy server", "server", {"servers": 8}),
        ("the needless wait", "communication", {"overlap": True}),
        ("a slow rank 0", "straggler", {"kvstore": "dist_async"}),
        ("a thin network", "communication", {"compression": "powersgd"}),
        ("64 GPUs", None, {"kvstore": "dist_sync"}),
        ("stale gradients", None, {"momentum": 0}),
    ],
)
def test_a_preset_shows_what_its_hint_says(name, bottleneck, remedy):
    lab = labkit.Lab(model=labkit.nn.mlp(hidden=3), seed=5, overlap=False)
    lab._toolbar.preset.value = name
    assert html.unescape(lab._message.value).count(PRESETS[name].hint) == 1
    settings, cluster = lab._launched
    lab.close()
    lab.run.wait()
    assert (len(lab.runs), lab.run.clock, lab.run.config.seed) == (1, "virtual", 0)
    settings["steps"] = 60 if name == "stale gradients" else 4
    before, after = (labkit.train(**settings | change, cluster=cluster) for change in ({}, remedy))
    if bottleneck:
        assert before.diagnose().bottleneck == bottleneck
        assert after.throughput > 1.15 * before.throughput
    elif name == "64 GPUs":
        assert before.throughput > 1.5 * after.throughput
    else:
        assert before.accuracy < 0.5 < 0.9 < after.accuracy
