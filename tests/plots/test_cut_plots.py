"""The timeline and the memory plot of models that are cut."""

import numpy as np
import pytest
from matplotlib.colors import to_rgba

import labkit
from labkit.parallel.timetable import actions_of
from labkit.plots.curves import curves
from labkit.plots.style import PHASES

pytestmark = pytest.mark.untimed

PIPELINE = {"workers": 4, "pipeline_parallel": 4, "accumulate": 4}


def train(**settings):
    model = labkit.Profile.transformer(layers=8, hidden=1024, heads=8, seq_len=1024, vocab=512)
    cluster = labkit.VirtualCluster(gpu="a100", tflops=10, gpus_per_host=8, network="infiniband")
    usual = {"model": model, "cluster": cluster, "kvstore": "allreduce", "batch_size": 4, "steps": 3}
    return labkit.train(**usual | settings)


def axes_titled(figure, title):
    return next((axes for axes in figure.axes if axes.get_title("left").startswith(title)), None)


def row_labels(figure):
    return [label.get_text() for label in axes_titled(figure, "Timeline").get_yticklabels()]


def numbers_in(timeline, top, bottom):
    """From left to right, between these rows."""
    numbers = [text for text in timeline.texts if text.get_text().isdigit()]
    inside = [text for text in numbers if top <= text.get_position()[1] < bottom]
    return [int(text.get_text()) for text in sorted(inside, key=lambda text: text.get_position())]


@pytest.mark.parametrize(
    ("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2), ("zero_bubble", 1)]
)
def test_the_timeline_numbers_each_pass_and_shows_the_bubble(schedule, chunks):
    run = train(**PIPELINE, schedule=schedule, virtual_stages=chunks)
    timeline = axes_titled(run.plot(), "Timeline")
    for stage in range(4):
        in_a_step = [action.micro_batch for action in actions_of(schedule, stage, 4, 4, chunks)]
        assert numbers_in(timeline, stage, stage + 1) == 2 * in_a_step

    bars = timeline.collections[0]
    end = timeline.get_xlim()[1] / 2  # the first step shown; after the run's last, a stage waits for nothing
    widths = np.array([np.ptp(path.vertices[:, 0].clip(0, end)) for path in bars.get_paths()])
    is_bubble = (bars.get_facecolor() == to_rgba(PHASES["bubble"])).all(axis=1)
    tables = run.diagnose().tables
    share = tables["waits"]["bubble"].sum() / tables["phases"].sum().sum()
    assert widths[is_bubble].sum() / (4 * end) == pytest.approx(share, abs=0.01)
    legend = [text.get_text() for text in timeline.get_legend().texts]
    assert "bubble" in legend
    assert ("weights" in legend) == (schedule == "zero_bubble")


def test_passes_with_no_room_get_no_number():
    timeline = axes_titled(train(workers=2, pipeline_parallel=2, accumulate=100, steps=1).plot(), "Timeline")
    assert numbers_in(timeline, 0, 2) == []


def test_a_repeated_step_has_its_numbers_on_its_own_passes():
    fault = labkit.Fault(rank=1, step=1, kind="kill")
    job = {"workers": 2, "pipeline_parallel": 2, "accumulate": 2, "batch_size": 16}
    run = train(**job, restarts=1, faults=[fault], overlap=False)  # so that no copy falls within a pass
    timeline = axes_titled(run.plot(), "Timeline")
    bars = timeline.collections[0]
    passes = [to_rgba(PHASES[phase]) for phase in ("forward", "backward")]
    drawn = [
        path
        for path, colour in zip(bars.get_paths(), bars.get_facecolor(), strict=True)
        if tuple(colour) in passes
    ]
    numbers = [text for text in timeline.texts if text.get_text().isdigit()]
    assert len(numbers) >= 3 * 2 * 4  # steps, stages and passes
    assert all(any(path.contains_point(text.get_position()) for path in drawn) for text in numbers)


def test_rows_are_named_by_their_place_and_the_names_fit():
    figure = train(workers=8, pipeline_parallel=2, tensor_parallel=2, accumulate=2, kvstore="fsdp").plot()
    assert row_labels(figure)[5] == "stage 1, replica 0, tensor 1"
    figure.draw_without_rendering()
    for axes in axes_titled(figure, "Timeline"), axes_titled(figure, "Memory"):
        assert min(label.get_window_extent().x0 for label in axes.get_yticklabels()) > 0
        assert not axes._left_title.get_window_extent().overlaps(axes.get_legend().get_window_extent())


def test_of_many_rows_each_stage_is_labelled_and_numbered_once():
    figure = train(workers=36, pipeline_parallel=2, accumulate=2, schedule="gpipe").plot()
    assert {"stage 0, replica 0", "stage 1, replica 0"} <= set(row_labels(figure))
    assert numbers_in(axes_titled(figure, "Timeline"), 18, 36) == [0, 1] * 4


@pytest.mark.parametrize(
    ("settings", "fullest"), [({"workers": 2}, 0), (PIPELINE | {"schedule": "gpipe"}, 3)]
)
def test_memory_is_stacked_under_the_timeline(settings, fullest):
    run = train(**settings)
    figure = run.plot()
    timeline, memory = axes_titled(figure, "Timeline"), axes_titled(figure, "Memory")
    assert f"rank {fullest}" in memory.get_title("left")
    assert memory.get_xlim() == pytest.approx(timeline.get_xlim())
    assert memory.get_position().intervalx == pytest.approx(timeline.get_position().intervalx)
    assert memory.get_position().y1 < timeline.get_position().y0
    assert [area.get_label() for area in memory.collections] == [
        "weights",
        "gradients",
        "optimizer",
        "activations",
    ]
    assert memory.collections[-1].get_paths()[0].vertices[:, 1].max() == run.peak_memory
    assert list(memory.lines[0].get_ydata()) == [run.peak_memory] * 2


def test_a_pipelines_throughput_is_level_to_its_end():
    run = train(**PIPELINE | {"steps": 4})
    assert curves(run._record).throughput.values == pytest.approx(run.throughput, rel=0.02)
