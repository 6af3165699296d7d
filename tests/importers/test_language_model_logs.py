"""Megatron's and torchtitan's logs, whose lines are for the whole job."""

import math

import pytest

import labkit

pytestmark = pytest.mark.untimed


def notes(run):
    return " ".join(run.diagnose().notes)


def values(run, name):
    return run.metrics.query("name == @name").value.tolist()


TODAY = (
    " [2025-01-01 10:00:00] iteration {n:8}/     100 | consumed samples: 640 | "
    "elapsed time per iteration (ms): 2000.0 | learning rate: 1.000000E-04 | global batch size:    64 | "
    "lm loss: {loss:.6E} | loss scale: 1.0 | grad norm: 0.500 |"
)
MEGATRONS = {
    "today": TODAY,
    "DeepSpeed": "node-b: " + TODAY + " TFLOPs: 9.50 |\nnode-a: [timer.py:260:stop] CurrSamplesPerSec=400.0",
    "every rank": "[default0]:" + TODAY + "\n[default1]:" + TODAY,
    "in seconds": TODAY.replace("(ms): 2000.0", "(s): 2.00"),
    "NeoX": " samples/sec: 32.000 | iteration {n}/ 100 | elapsed time per iteration (ms): 2000.0 | "
    "learning rate: 1.000E-04 | approx flops per GPU: 9.5TFLOPS | lm_loss: {loss:.6E} |",
    "2019": " iteration {n}/ 100 | elapsed time per iteration (ms): 2000.0 | learning rate 1.000E-04 | "
    "lm loss {loss:.6E} | loss scale 1.0 |",
}


def megatron(steps, loss=2.5, line=TODAY):
    return [line.format(n=n, loss=loss) for n in steps]


@pytest.mark.parametrize("dialect", MEGATRONS)
def test_every_megatron_gives_the_same_job(load_log, dialect):
    run = load_log(
        "using world size: 8 and model-parallel size: 2",
        "  batch_size ...................... 16",
        "  model_parallel_size ............. 2",
        "[INFO] [config.py:978:print]   world_size ................... 4",
        *megatron([10, 20, 30, 40, 50], line=MEGATRONS[dialect]),
        " validation loss at iteration 40 | lm loss value: 3.000000E+00 | lm loss PPL: 2.008554E+01 |",
        " validation loss at iteration 50 on test set | lm loss value: 9.000000E+00 |",
    )
    assert (run.config.workers, run.throughput) == (8, pytest.approx(32))
    assert run.steps[["step", "end", "samples", "loss", "lr"]].iloc[-1].tolist() == [50, 100, 640, 2.5, 1e-4]
    assert run.metrics.query("name == 'validation_loss'")[["time", "value"]].to_numpy().tolist() == [[80, 3]]
    assert run.diagnose().sentence.startswith("The job does 32 samples/s")
    assert "missing" not in notes(run)


def test_a_restart_undoes_the_steps_since_its_checkpoint(load_log, tmp_path):
    first, second = megatron(range(1, 9), loss=3), megatron([5, 6], loss=2)
    later = [line.replace("10:00:00", "11:00:00") for line in second]
    assert load_log(*first, *later, name="slurm-1.out").steps.loss.tolist() == [3, 3, 3, 3, 2, 2]
    load_log(*first, name="slurm-1.out")
    load_log(*later, name="slurm-2.out")
    assert labkit.load(tmp_path).steps.loss.tolist() == [3, 3, 3, 3, 2, 2]


def test_two_jobs_in_a_folder_are_refused(load_log, tmp_path):
    load_log(*megatron([1, 2], loss=3), name="a.log")
    load_log(*megatron([1, 2], loss=2), name="b.log")
    with pytest.raises(labkit.DataError, match=r"a.log and .*b.log seem to be logs of different jobs"):
        labkit.load(tmp_path)


def test_a_loss_that_is_cut_short_is_not_believed(load_log):
    *whole, last = megatron([1, 2, 3], loss=11)
    run = load_log(*whole, last[: last.index("E+01")], end="")
    assert run.steps.loss.tolist() == [11, 11]
    assert "cut off at line 3" in notes(run)


def test_a_decimal_comma_is_refused(load_log):
    with pytest.raises(labkit.DataError, match="line 1: expected 'iteration"):
        load_log(*megatron([1], line=TODAY.replace("2000.0", "2000,5")))


def test_the_first_loss_of_a_large_job_is_not_a_mean_of_many_lines(load_log):
    falling = [megatron([n], loss=max(10 - n, 2))[0] for n in range(1, 61)]
    assert load_log("using world size: 512", *falling).diagnose().warnings == []


def titan(step, prefix="[rank0]:[titan] ", speed="tps: 8,192", loss=6.5):
    """A step takes 2 s."""
    stamp = f"2025-01-01 10:{step // 30:02}:{2 * step % 60:02},000"
    fields = f"step: {step:2}", f"loss: {loss:7.4f}", "memory: 40.00GiB(50.00%)", speed, "mfu: 30.00%"
    return (
        f"{prefix}{stamp} - root - INFO - " + "  ".join(f"\x1b[32m{field}" for field in fields) + "\x1b[39m"
    )


STEPS = [1, 10, 20, 30, 40]
BATCH = "Trainer is initialized with local batch size 8, global batch size 32, sequence length 4096"
MESH = "Building 2-D device mesh with ['dp_shard', 'tp'], [4, 2]"
NAMED_MESH = (
    "Building device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=4, etp=2"
)
TOKENS = (
    "Trainer is initialized with 131072 tokens per train step, maximum context length 4096, total steps 40"
)


@pytest.mark.parametrize(
    ("header", "prefixes", "speed"),
    [
        ([MESH, BATCH], ["[rank0]:"], "wps: 8,192"),
        ([MESH, BATCH], ["[rank0]:[titan] ", "[rank1]:[titan] "], "tps: 8,192  tflops: 300.00"),
        ([NAMED_MESH, TOKENS], ["[titan] "] * 8, "tps: 8192"),
    ],
)
def test_every_torchtitan_gives_the_same_job(load_log, header, prefixes, speed):
    run = load_log(*header, *(titan(step, prefix, speed) for step in STEPS for prefix in prefixes))
    assert (run.config.workers, run.throughput) == (8, pytest.approx(16))
    assert (run.steps.step.tolist(), run.steps.end.tolist()) == (STEPS, [2 * step for step in STEPS])
    assert (values(run, "mfu"), values(run, "tokens_per_second_per_gpu")) == ([30] * 5, [8192] * 5)
    assert "restart" not in notes(run)


def test_the_loss_is_the_last_stages_and_a_validation_is_no_step(load_log):
    lines = [titan(step, loss=loss) for step in STEPS for loss in (-1, 6.5, -1)]
    run = load_log(MESH, BATCH, *lines, titan(40, loss=7).replace("step:", "validate step:"))
    assert (run.steps.loss.tolist(), values(run, "validation_loss")) == ([6.5] * 5, [7])


def test_without_its_first_lines_a_log_gives_times_and_no_throughput(load_log):
    run = load_log(*map(titan, STEPS[2:]))
    assert math.isnan(run.throughput)
    assert run.diagnose().sentence.startswith("A step takes 2 s.")
    assert "no batch size" in notes(run)
    assert load_log(BATCH, *map(titan, STEPS[2:])).throughput == pytest.approx(16)


def test_a_log_that_was_copied_from_a_web_page_gives_the_same(load_log):
    lines = [MESH, BATCH, *map(titan, STEPS)]
    copied = load_log(*(line.replace(" ", "\N{NO-BREAK SPACE}") for line in lines))
    assert copied.steps.equals(load_log(*lines).steps)


def test_a_last_loss_that_is_not_a_number_is_pointed_out(load_log):
    assert "last loss in train.log is nan" in notes(load_log(titan(1), titan(2, loss=math.nan)))
