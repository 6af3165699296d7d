"""What each lesson's text says will happen. Its function is run in its kernel, on its own variables."""

import numpy as np
import pytest

approx = pytest.approx


def phases(run):
    return run.diagnose().tables["phases"]


def peak_loss(run):
    return run.steps.groupby("step").loss.mean().max()


def most_gigabytes(run, kind):
    """Of each worker."""
    return run.memory[run.memory.kind == kind].groupby("rank").bytes.max() / 1e9


def lesson_01(run, **_):
    assert phases(run)["wait"][1] > phases(run)["wait"][0] + 0.009
    assert phases(run).sum(axis=1)[0] == approx(phases(run).sum(axis=1)[1], rel=0.01)
    assert (run.diagnose().rank, run.diagnose().phase) == (0, "backward")


def lesson_02(gap, weak, strong, alone, plain, scaled, cold, warm, **_):
    assert gap < 1e-5
    assert weak.efficiency.iloc[-1] > 0.7 > 0.3 > strong.efficiency.iloc[-1]
    assert plain.accuracy < alone.accuracy - 0.08
    assert scaled.accuracy == approx(alone.accuracy, abs=0.02)
    assert peak_loss(cold) > 3 * cold.steps.loss[0]
    assert peak_loss(warm) < 1.1 * warm.steps.loss[0]
    assert min(cold.accuracy, warm.accuracy) > 0.9


def lesson_03(pulled, racing, waiting, table, lone, **_):
    assert pulled == [(1, 6)] * 3
    assert "outran rank 0's init" in racing[1]
    assert waiting == ["pulled"] * 2
    assert lone.diagnose().tables["servers"].bytes_in[0] / 1.177e9 == approx(3.8, abs=0.1)
    server = lone.diagnose().tables["servers"].iloc[0]
    assert server.bytes_out == approx(server.bytes_in, rel=0.02)
    assert server.working < 0.25 * phases(lone).iloc[0].sum()
    assert table.throughput.is_monotonic_increasing
    assert table.throughput.iloc[-1] / table.throughput.iloc[0] > lone.diagnose().speedup
    assert (table.bottleneck.iloc[0], table.bottleneck.iloc[-1]) == ("server", "compute")


def lesson_04(refusal, sync, stale, cures, race, **_):
    assert "needs an optimizer" in refusal
    assert sync.accuracy > 0.95 > 0.6 > stale.accuracy
    assert stale.throughput == approx(sync.throughput, rel=0.1)
    assert all(phases(run)["wait"].mean() > 0.5 * phases(run).sum(axis=1).mean() for run in (sync, stale))
    assert min(run.accuracy for run in cures) > 0.9
    assert [run.steps.staleness.mean() for run in (stale, *cures)] == approx([7, 3.5, 7, 0], abs=0.2)
    times = race.time_to_accuracy(0.9).set_axis(race.kvstore)
    assert 2 * times["dist_async"] < times.drop("dist_async").min()
    assert times.idxmax() == "dist_sync"
    whole = race.set_index("kvstore").seconds
    assert whole["dist_async"] < 0.35 * whole.drop("dist_async").min()
    assert whole[["dist_ssp", "local_sgd"]].min() > 0.8 * whole["dist_sync"]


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
    assert phases(run)["copy"][0] == approx(0.04, rel=0.05)
    sums = run.spans.query("phase == 'allreduce'")
    assert (sums.end - sums.start).groupby(sums["rank"]).sum().idxmin() == 0
    assert (diagnosis.rank, diagnosis.phase) == (0, "copy")
    assert "the cause is in its work" in str(in_its_work)
    assert "the cause is that machine" in str(in_the_machine)
    assert (failed.error.rank, gap) == (1, 0)
    assert 0 < resumed.steps.step.min() <= 250


def lesson_09(run, alone, slow, fast, traced, watched, **_):
    assert run.accuracy > 0.95
    assert phases(slow)["wait"].mean() == approx(0.016, rel=0.15)
    assert slow.throughput < 0.5 * min(fast.throughput, 8 * alone.throughput)
    assert phases(fast)["wait"].mean() == approx(0.002, rel=0.25)
    assert phases(watched)["data"][1] > 2 * phases(watched)["data"][0]
    assert (traced.diagnose().rank, traced.diagnose().phase) == (2, "data")
    assert traced.what_if(network="infiniband").throughput < 1.15 * traced.throughput


def lesson_10(too_large, stages, held, again, saved, **_):
    state = sum(too_large.needed[kind] for kind in ("weights", "gradients", "optimizer"))
    assert state == approx(128e9, rel=0.01)
    assert "82.5 GB" in str(too_large)
    for kvstore, kind in ("zero", "optimizer"), ("zero2", "gradients"), ("fsdp", "weights"):
        assert held[kind][kvstore] == approx(held[kind]["allreduce"] / 8, rel=0.01)
    assert held.weights["zero2"] < held.weights["zero"]
    assert held.activations.nunique() == 1
    assert held.loc["fsdp"].idxmax() == "activations"
    assert list(held.index[held.sum(axis=1) < 82.5]) == ["zero2", "fsdp"]
    assert stages["fsdp"].throughput >= stages["allreduce"].throughput
    assert 1.25 < stages["fsdp"].throughput / again.throughput < 4 / 3
    assert saved < 0.2 * held.activations["fsdp"]


def lesson_11(whole, by_rows, by_columns, gap, split, sharded, **_):
    assert (np.allclose(by_rows, whole), np.allclose(by_columns, whole)) == (False, True)
    assert gap < 1e-5
    assert split[1].throughput < 0.5 * split[8].throughput < split[4].throughput < split[8].throughput
    assert phases(split[1])["wait"].mean() > 0.5 * phases(split[1]).sum(axis=1).mean()
    assert split[1].diagnose().bottleneck == "tensor_parallel"
    assert "Each host has one worker" in str(split[1].diagnose())
    assert sharded[1].throughput > 0.9 * sharded[8].throughput


def lesson_12(filled, in_turns, woven, put_off, my_1f1b, job, apart, labkit, **_):
    for m, run in filled.items():
        idle = run.diagnose().tables["waits"]["bubble"].mean() / (m / run.throughput)
        assert idle == approx(3 / (m + 3), abs=0.015)
    gpipe, turns, interleaved, split = (
        most_gigabytes(run, "activations") for run in (filled[8], in_turns, woven, put_off)
    )
    assert most_gigabytes(filled[16], "activations")[0] == approx(2 * gpipe[0], rel=0.02)
    assert in_turns.throughput == approx(filled[8].throughput, rel=0.01)
    assert turns[0] == approx(gpipe[0] / 2, rel=0.02)
    assert min(woven.throughput, put_off.throughput) > 1.1 * in_turns.throughput
    assert (interleaved > turns).all()
    assert split[3] == approx(split[0], rel=0.05)
    pink = in_turns.spans.query("phase == 'allreduce'")
    assert (set(pink["rank"]), set(pink.key)) == ({0, 3}, {"tokens"})
    own = labkit.train(**job, schedule=my_1f1b, accumulate=8)
    assert own.throughput == approx(in_turns.throughput, rel=0.001)
    fast, slow = (
        labkit.train(**job | {"cluster": cluster}, accumulate=8)
        for cluster in (apart, apart.replace(network="10gbe"))
    )
    assert fast.throughput > 0.95 * in_turns.throughput
    assert slow.throughput < 0.6 * fast.throughput


def lesson_13(once, intervals, best_interval, rounds, often, seldom, **_):
    assert once.goodput == approx(30 / 39, abs=0.02)
    stalls = once.spans.query("phase == 'checkpoint' and lane == 'main'")
    assert (stalls.end - stalls.start).max() == approx(10, abs=0.5)
    assert round(best_interval(10, 7200) / 60) == 6
    each_step, young, hourly = intervals.goodput
    assert hourly < each_step < young == approx(0.94, abs=0.01)
    seconds, samples = (rounds[name] / rounds[name][0] for name in rounds)
    assert (seconds[2], seconds[8]) == approx((0.75, 0.5), abs=0.03)
    assert (samples[2], samples[8]) == approx((1.2, 1), abs=0.03)
    assert seldom.throughput / often.throughput == approx(25, rel=0.1)
    assert (often.accuracy, seldom.accuracy) == approx((0.98, 0.98), abs=0.01)


def lesson_14(count_parameters, step_seconds, too_large, found, seconds, largest, **_):
    assert count_parameters(80, 8192, 28_672, 32_000, 64, 8) == approx(69e9, rel=0.005)
    assert too_large.needed["activations"] == approx(176e9, rel=0.02)
    assert too_large.fits_with == {"recompute": "full"}
    best, second = found.table.iloc[0], found.table.iloc[1]
    assert (best.kvstore, best.recompute, best.tensor_parallel, best.pipeline_parallel) == (
        "fsdp",
        "full",
        1,
        1,
    )
    assert best.peak_memory < 40e9
    assert second.recompute != "full"
    assert second.step_seconds < 1.06 * best.step_seconds
    by_hand, published, simulated = seconds.values()
    assert (by_hand, published, simulated) == approx((8.6, 9.2, 9.5), abs=0.05)
    assert simulated == approx(best.step_seconds, rel=0.001)
    assert step_seconds(405e9, 2048 * 8192, 16_384, 989, 0.4) == approx(6.3, abs=0.05)
    assert 2048 / largest.throughput == approx(2 * 6.3, rel=0.1)
    assert largest.diagnose().bottleneck == "bubble"
