"""What each lesson's text says will happen. Its function is run in its kernel, on its own variables."""

import numpy as np
import pytest

approx = pytest.approx


def phases(run):
    return run.diagnose().tables["phases"]


def peak_loss(run):
    return run.steps.groupby("step").loss.mean().max()


def lesson_01(run, **_):
    assert phases(run)["wait"][1] > phases(run)["wait"][0] + 0.009
    assert phases(run).sum(axis=1)[0] == approx(phases(run).sum(axis=1)[1], rel=0.01)
    assert (run.diagnose().rank, run.diagnose().phase) == (0, "backward")


def lesson_02(gap, weak, strong, alone, plain, scaled, cold, warm, **_):
    assert gap < 1e-5
    assert weak.efficiency.iloc[-1] > 0.7 > 0.3 > strong.efficiency.iloc[-1]
    assert plain.accuracy < alone.accuracy - 0.08
    assert scaled.accuracy == approx(alone.accuracy, abs=0.02)
    assert peak_loss(cold) > 3 * cold.steps.loss[0] > peak_loss(warm)
    assert cold.accuracy > 0.9


def lesson_03(pulled, racing, waiting, table, lone, **_):
    assert pulled == [(1, 6)] * 3
    assert "outran rank 0's init" in racing[1]
    assert waiting == ["pulled"] * 2
    assert lone.diagnose().tables["servers"].bytes_in[0] / 1.177e9 == approx(3.8, abs=0.1)
    assert table.throughput.is_monotonic_increasing
    assert (table.bottleneck.iloc[0], table.bottleneck.iloc[-1]) == ("server", "compute")


def lesson_04(refusal, sync, stale, cures, race, **_):
    assert "needs an optimizer" in refusal
    assert sync.accuracy > 0.95 > 0.6 > stale.accuracy
    assert min(run.accuracy for run in cures) > 0.9
    assert [run.steps.staleness.mean() for run in (stale, *cures)] == approx([7, 3.5, 7, 0], abs=0.2)
    times = race.time_to_accuracy(0.9).set_axis(race.kvstore)
    assert 2 * times["dist_async"] < times.drop("dist_async").min()


def lesson_05(naive, timings, speeds, both, **_):
    assert naive.text.splitlines()[4].split()[-2:] == [f"{n * 4.194304:.2f}" for n in (7, 2 * 7 / 8)]
    winners = timings.pivot(index="size", columns="algorithm", values="time").idxmin(axis=1)
    assert (winners.iloc[0], winners.iloc[-1]) == ("tree", "ring")
    assert speeds.here["8 servers"] == approx(speeds.here["allreduce"], rel=0.03)
    assert speeds.here["4 servers"] < 0.9 * speeds.here["allreduce"]
    whole, part = (run.metrics.query("name == 'optimizer_bytes'").value.max() for run in both.values())
    assert whole == approx(4 * part, rel=0.01)
    assert all(np.array_equal(x, both["zero"].weights[name]) for name, x in both["allreduce"].weights.items())


def lesson_06(before, after, urgent, buckets, best_bucket, alpha, backward_seconds, **_):
    assert after.throughput / before.throughput == approx(1.3, abs=0.05)
    assert phases(urgent)["wait"].max() < 0.1 * phases(after)["wait"].min()
    speeds = buckets.set_index("bucket_mb").throughput
    assert speeds.idxmax() == round(best_bucket(100, backward_seconds, alpha)) == 6
    assert min(speeds[3], speeds[12]) > 0.96 * speeds[6]


def lesson_07(table, half, kept, lost, **_):
    plain, signs = (table.set_index("compression").loc[name] for name in ("None", "1bit"))
    assert plain["bytes a push"] / signs["bytes a push"] == approx(32, rel=0.02)
    assert min(signs.accuracy, half.accuracy) > plain.accuracy - 0.02
    assert 1.5 < signs.throughput / plain.throughput < 2
    assert half.throughput == approx(signs.throughput, rel=0.1)
    assert kept.accuracy > lost.accuracy + 0.08


def lesson_08(run, diagnosis, in_its_work, in_the_machine, failed, resumed, gap, **_):
    sums = run.spans.query("phase == 'allreduce'")
    assert (sums.end - sums.start).groupby(sums["rank"]).sum().idxmin() == 0
    assert (diagnosis.rank, diagnosis.phase) == (0, "copy")
    assert "the cause is in its work" in str(in_its_work)
    assert "the cause is that machine" in str(in_the_machine)
    assert (failed.error.rank, gap) == (1, 0)
    assert 0 < resumed.steps.step.min() <= 250


def lesson_09(run, alone, slow, fast, traced, **_):
    assert run.accuracy > 0.95
    assert phases(slow)["wait"].mean() == approx(0.016, rel=0.15)
    assert slow.throughput < 0.5 * min(fast.throughput, 8 * alone.throughput)
    assert (traced.diagnose().rank, traced.diagnose().phase) == (2, "data")
    assert traced.what_if(network="infiniband").throughput < 1.15 * traced.throughput
