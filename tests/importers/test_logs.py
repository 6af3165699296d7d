import gzip
import math
import shutil

import pytest
from helpers import ROOT

import labkit
from labkit.analysis import summary
from labkit.cli.speedometer import print_speedometer
from labkit.importers import read_outside

pytestmark = pytest.mark.untimed

DATA = ROOT / "tests/data"
TRAIN_LOG = DATA / "mxnet-dist-sync/train.log"


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", newline="\n"):
        (tmp_path / "train.log").write_text(text, encoding, newline=newline)
        return read_outside(tmp_path / "train.log")

    return read


def speeds(record):
    steps = record.frame("steps")
    return (steps.samples / (steps.end - steps.start)).round(6).tolist()


def limits(record):
    return " ".join(record.info.limits)


def test_overlap_made_vgg16_a_fifth_faster():
    before, after = (read_outside(DATA / f"vgg16-overlap-{when}.log") for when in ("before", "after"))
    assert summary.throughput(before) / 2 == pytest.approx(81, abs=0.5)
    assert summary.throughput(after) / 2 == pytest.approx(96, abs=0.5)
    assert summary.throughput(after) / summary.throughput(before) == pytest.approx(1.19, abs=0.005)
    assert (after.info.name, after.info.source) == ("vgg16-overlap-after", "Speedometer log")
    assert (after.info.data, after.info.settings["workers"]) == ({"ranks_known": False}, 2)
    assert (after.count("steps"), after.count("spans")) == (12, 0)


def test_a_log_with_ranks_and_time_stamps():
    record = read_outside(TRAIN_LOG)
    steps, epochs = record.frame("steps"), record.frame("epochs")
    assert (record.info.data, record.info.settings["batch_size"]) == ({}, 64)
    assert steps.groupby("rank").step.agg(list).tolist() == [list(range(12))] * 2
    assert (set(steps.samples), speeds(record)[:2]) == ({6400}, [12841.91, 12880.29])
    assert epochs.accuracy.tolist() == [0.8437, 0.8467, 0.8575]
    assert epochs.top_k_accuracy.tolist() == [0.996, 0.9971, 0.9967]


def test_stamps_in_whole_seconds_give_no_batch_size(read):
    coarse = "".join(line[:19] + line[23:] for line in TRAIN_LOG.read_text().splitlines(keepends=True))
    assert read(coarse).info.settings["batch_size"] is None


DIALECTS = {
    "before 0.10": "INFO:root:Epoch[0] Batch [{b}]\tSpeed: {s} samples/sec\tTrain-accuracy=0.500000\n"
    "INFO:root:Epoch[0] Batch [{b}]\tSpeed: {s} samples/sec\tTrain-cross-entropy=0.250000\n",
    "from 1.4": "INFO:root:Epoch[0] Batch [{a}-{b}]\tSpeed: {s} samples/sec\taccuracy=nan\tloss=0.250000\n",
    "no reset": "INFO:root:Epoch[0] Batch [0-{b}]\tSpeed: {s} samples/sec\taccuracy=inf\tloss=0.250000\n",
    "Gluon": "INFO:root:Epoch[0] Batch [{b}]\tSpeed: {s} samples/sec\taccuracy=0.500000, loss=0.250000\n",
    "mpirun": "[1,0]<stderr>:\x1b[32mEpoch[0] Batch [{b}]\x1b[0m\tSpeed: {s} samples/sec\tloss=2.5e-1\n",
    "no metric": "INFO:root:Iter[0] Batch [{b}]\tSpeed: {s} samples/sec\n",
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect_gives_the_same_steps(read, dialect):
    lines = [DIALECTS[dialect].format(a=a, b=a + 20, s=speed) for a, speed in ((0, 100.5), (20, 200.0))]
    record = read("{'lr': 0.1}\n" + "a warning\n".join(lines))
    steps = record.frame("steps")
    assert (speeds(record), steps.samples.tolist(), steps["rank"].tolist()) == (
        [100.5, 200],
        [20, 20],
        [0, 0],
    )
    assert steps.loss.tolist() == pytest.approx(
        [math.nan if dialect == "no metric" else 0.25] * 2, nan_ok=True
    )


def test_gluons_epochs(read):
    record = read(
        "Epoch[3] Batch [50]\tSpeed: 25.000000 samples/sec\taccuracy=0.100000\n"
        "[Epoch 3] training: accuracy=0.200000, loss=1.500000\n"
        "[Epoch 3] time cost: 2.100000\n"
        "[Epoch 3] validation: accuracy=0.300000, top_k_accuracy_5=0.700000\n"
    )
    assert record.frame("epochs").to_numpy().tolist() == [[3, 2.0, 1.5, 0.3, 0.7]]


def test_labkits_own_log_reads_back(read, capsys):
    run = labkit.launch(workers=2, epochs=2, cluster=labkit.VirtualCluster())
    print_speedometer(run, 5)
    record = read(capsys.readouterr().out)
    assert (record.info.settings["workers"], record.info.data) == (2, {})
    for column in "epoch", "loss", "accuracy":
        assert record.frame("epochs")[column].tolist() == pytest.approx(
            run._record.frame("epochs")[column].tolist(), abs=1e-6
        )
    assert summary.throughput(record) == pytest.approx(summary.throughput(run._record), rel=0.2)


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\n"), ("cp1252", "\r")],
)
def test_encodings_and_line_ends_change_nothing(read, encoding, newline):
    record, plain = read("café\n" + TRAIN_LOG.read_text(), encoding, newline), read_outside(TRAIN_LOG)
    assert record.frame("steps").equals(plain.frame("steps"))
    assert record.info.limits == plain.info.limits


def test_a_number_cut_short_is_not_believed(read):
    text = TRAIN_LOG.read_text()
    record = read(text[: text.index("0.857500") + 3])
    assert summary.accuracy(record) == 0.8467
    assert "train.log is cut off at line 53" in limits(record)
    assert "cut off" not in limits(read(text.rstrip()))


def test_nor_is_one_that_is_cut_within_a_character(tmp_path):
    text = TRAIN_LOG.read_text()
    (cut := tmp_path / "train.log").write_bytes(text[: text.index("0.857500") + 4].encode("utf-16")[:-1])
    assert summary.accuracy(read_outside(cut)) == 0.8467


def test_cut_off_gzip_keeps_its_whole_lines(tmp_path):
    (cut := tmp_path / "train.log.gz").write_bytes(gzip.compress(TRAIN_LOG.read_bytes())[:-150])
    record = read_outside(cut)
    assert speeds(record)[:16] == speeds(read_outside(TRAIN_LOG))[:16]
    assert "train.log.gz is cut off" in limits(record)


def line(rank, batch, speed):
    return f"Node[{rank}] Epoch[0] Batch [{batch}]\tSpeed: {speed} samples/sec\n"


def test_odd_lines_and_missing_ranks_are_named(read):
    shared_line = line(0, 10, 5).rstrip() + line(2, 10, 6)
    record = read(shared_line + line(0, 20, "inf") + line(2, 20, "0.00") + line(2, 10, 7))
    assert (speeds(record), record.info.settings["workers"]) == ([5, 7], 3)
    for words in "Rank 1 is missing", "lines 2 and 3", "repeats batches":
        assert words in limits(record)


def test_a_decimal_comma_is_refused(read):
    with pytest.raises(labkit.DataError, match=r"train.log, line 2: expected .* found .*93,98"):
        read("start\n" + line(0, 10, "93,98"))


def test_a_folder_has_a_log_for_each_worker(tmp_path):
    for rank in 0, 1:
        (tmp_path / f"worker{rank}.out").write_text(f"Epoch[0] Batch [10]\tSpeed: {rank + 5} samples/sec\n")
    record = read_outside(tmp_path)
    assert (speeds(record), record.info.data) == ([5, 6], {})


def test_logs_of_two_jobs_are_not_added_up(tmp_path):
    for log in DATA.glob("vgg16*.log"):
        shutil.copy(log, tmp_path)
    with pytest.raises(
        labkit.DataError, match=r"after.log and .*before.log seem to be logs of different jobs"
    ):
        read_outside(tmp_path)
