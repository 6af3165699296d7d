"""Restarts, logs with no speeds, and GluonCV's tasks."""

import math

import pytest

import labkit

pytestmark = pytest.mark.untimed


def notes(run):
    return " ".join(run.diagnose().notes)


def epoch(number, speed, accuracy, workers=1, lines=4):
    speeds = [f"Epoch[{number}] Batch [{10 * (n + 1)}]\tSpeed: {speed} samples/sec" for n in range(lines)]
    score = f"Epoch[{number}] Validation-accuracy={accuracy:.6f}"
    return [line for line in [*speeds, score] for _ in range(workers)]


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(("reached", "resumed", "last"), [(3, 3, 5), (3, 1, 5), (3, 0, 3), (4, 2, 2)])
def test_a_restart_adds_no_worker_and_its_lines_count(load_log, workers, reached, resumed, last):
    before = [line for number in range(reached + 1) for line in epoch(number, 100, 0.25, workers)]
    after = [line for number in range(resumed, last + 1) for line in epoch(number, 200, 0.5, workers)]
    run = load_log(*before, "Start training with [gpu(0)]", *after)
    assert run.config.workers == workers
    speeds = (run.steps.samples / (run.steps.end - run.steps.start)).groupby(run.steps.epoch).mean()
    assert speeds.tolist() == pytest.approx([100] * resumed + [200] * (last + 1 - resumed))
    assert run.epochs.accuracy.tolist() == [0.25] * resumed + [0.5] * (last + 1 - resumed)
    assert "as after a restart" in notes(run)


@pytest.mark.parametrize("lag", [1, 2, 5])
def test_a_worker_that_trails_is_no_restart(load_log, lag):
    lines = epoch(0, 100, 0.5, lines=12)[:-1]
    turns = sorted([*enumerate(lines), *enumerate(lines, start=lag)])
    run = load_log(*(line for _, line in turns))
    assert (run.config.workers, len(run.steps)) == (2, 24)
    assert "restart" not in notes(run)


def test_time_stamps_show_that_logs_put_end_to_end_ran_side_by_side(load_log):
    lines = [f"2020-01-01 10:00:{n:02} {line}" for n, line in enumerate(epoch(0, 100, 0.5, lines=6))]
    assert load_log(*lines, *lines).config.workers == 2


def test_a_log_with_no_speeds_gives_its_epochs(load_log):
    lines = []
    for number in range(4):
        lines += [
            f"INFO:root:Epoch[{number}] Train-accuracy=0.500000",
            f"Epoch[{number}] Time cost=10.000",
        ] * 2
        lines += [f"INFO:root:Epoch[{number}] Validation-accuracy=0.{number}{last}0000" for last in (2, 4)]
    run = load_log(*lines)
    assert (run.config.workers, len(run.steps), run.accuracy) == (2, 0, pytest.approx(0.33))
    assert run.epochs.time.tolist() == [10, 20, 30, 40]
    assert math.isnan(run.throughput)


def test_a_log_of_scores_beside_that_of_training_is_skipped(load_log, tmp_path):
    load_log("Epoch[0] Validation-accuracy=0.900000", name="test.log")
    load_log(*epoch(0, 100, 0.5))
    run = labkit.load(tmp_path)
    assert run.accuracy == 0.5
    assert "Skipped test.log" in notes(run)


def test_classification_gives_accuracies_from_error_rates(load_log):
    run = load_log(
        "Epoch[0] Batch [49]\tSpeed: 400.000000 samples/sec\taccuracy=0.100000\tlr=0.100000",
        "Epoch[0] Batch [99]\tSpeed: 400.000000 samples/sec\taccuracy=0.200000\tlr=0.100000",
        "[Epoch 0] speed: 390 samples/sec\ttime cost: 16.000000",
        "[Epoch 0] validation: err-top1=0.250000 err-top5=0.125000",
    )
    assert (run.throughput, run.accuracy, run.epochs.top_k_accuracy[0]) == (400, 0.75, 0.875)
    assert run.epochs.time[0] == pytest.approx(16)


@pytest.mark.parametrize(
    ("figures", "validation"),
    [
        ("LR: 1.00E-03, Speed: 80.000 samples/sec, ObjLoss=2.000, ClassLoss=1.500", "cat=0.9\nmAP=0.625"),
        ("Speed: 80.000 samples/sec, CrossEntropy=3.000, SmoothL1=0.500", "train=0.9\nmAP=0.625"),
        (
            "Speed: 80.000 samples/sec, RPN_Conf=1.500,RCNN_SmoothL1=2.000,RPNAcc=0.900,RPNL1Loss=0.400",
            "cat=70.1\n~~~~ MeanAP @ IoU=[0.50,0.95] ~~~~\n=62.5",
        ),
    ],
)
def test_detection_gives_speed_loss_and_mean_precision(load_log, figures, validation):
    batches = [f"[Epoch 0][Batch {batch}], {figures}" for batch in (99, 199)]
    run = load_log("Start training from [Epoch 0]", *batches, "[Epoch 0] Validation: ", validation)
    assert (run.throughput, run.steps.loss.tolist()) == (80, [3.5, 3.5])
    assert run.metrics[["name", "value"]].to_numpy().tolist() == [["validation_map", 0.625]]
    assert math.isnan(run.accuracy)


@pytest.mark.parametrize(
    "batch", ["Epoch[007] Batch [0019]/[0040]\tSpeed: 50.000000 samples/sec\t loss=2.000000", ""]
)
def test_videos_give_percentages_and_may_have_no_line_for_a_batch(load_log, batch):
    run = load_log(
        batch,
        "[Epoch 007] training: accuracy=60.000000\t loss=1.250000",
        "[Epoch 007] speed: 50 samples/sec\ttime cost: 8.000000",
        "[Epoch 007] validation: acc-top1=0.500000 acc-top5=75.000000 loss=1.750000",
    )
    assert run.throughput == pytest.approx(50)
    assert run.epochs.drop(columns="time").to_numpy().tolist() == [[7, 1.25, 0.005, 0.75]]


def test_cifar_has_an_epoch_on_a_line(load_log):
    run = load_log(
        *(f"[Epoch {n}] train=0.500000 val=0.{n}50000 loss=1.500000 time: 8.000000" for n in (0, 1))
    )
    assert run.epochs[["time", "loss", "accuracy"]].to_numpy().tolist() == [[8, 1.5, 0.05], [16, 1.5, 0.15]]
    assert run.plot().axes[1].lines[0].get_ydata().tolist() == [1.5, 1.5]


def test_segmentation_gives_the_last_of_a_progress_bars_means(load_log):
    bars = [f"Epoch 0, validation pixAcc: 0.{n}00, mIoU: 0.{n}50:  50%|##  | 1/2" for n in (3, 4)]
    run = load_log("Epoch 0, training loss 2.000: 50%\rEpoch 0, training loss 1.000: 100%", "\r".join(bars))
    assert (run.config.workers, run.accuracy, run.epochs.loss[0]) == (1, 0.4, 1)
    assert run.plot().axes[2].get_xlabel() == "epochs"
