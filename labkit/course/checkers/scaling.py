"""Sharing a batch out, and what more workers gain: lessons 2 and 9."""

from numpy.random import Generator

from labkit.config.cluster import VirtualCluster
from labkit.course.on_ranks import simulated
from labkit.course.trial import Answer, Trial, expect_result, shown
from labkit.runs.profile import Profile

_NETWORKS = ["1gbe", "10gbe", "100gbe"]
_GOAL = 0.8  # of perfect scaling


def combine(rng: Generator, answer: Answer) -> None:
    for workers in 2, 2, 3, 5, 1, 8:
        counts = rng.choice(range(1, 20), workers, replace=False).tolist()
        means = rng.uniform(-9, 9, workers).round(2).tolist()
        every_sample = [mean for mean, count in zip(means, counts, strict=True) for _ in range(count)]
        expected = sum(every_sample) / len(every_sample)
        if abs(expected) > 0.001:  # rounding errors have no size beside a zero
            hint = "Every sample counts equally, so a worker with more samples counts for more."
            expect_result(answer, expected, hint, means=means, counts=counts)


def efficiency(rng: Generator, answer: Answer) -> None:
    for workers in 2, int(rng.integers(3, 9)), int(rng.integers(9, 200)):
        compute = round(rng.uniform(0.5, 5), 2)
        for exchange in 0.0, round(rng.uniform(0.05, 0.4), 2):
            step = compute / workers + exchange
            hint = (
                f"A step takes {step:.4g} s, and one worker took {compute} s. Divide the gain by {workers}."
            )
            share_of_computing = 1 - exchange / step
            expect_result(
                answer, share_of_computing, hint, workers=workers, compute=compute, exchange=exchange
            )


def cheapest(rng: Generator, answer: Answer) -> None:
    """On 10 GbE, one model comes just above the goal, and another just below it."""
    for aimed_at, networks in (0.83, _NETWORKS), (0.77, _NETWORKS), (0.77, _NETWORKS[:2]):
        workers = int(rng.integers(4, 9))
        compute = rng.uniform(0.1, 0.3)  # seconds a step
        exchange = compute * (1 / aimed_at - 1)
        megabytes = exchange * 1170 * workers / (2 * (workers - 1))  # a ring at 1,170 MB/s takes so long
        model = Profile(megabytes=megabytes, samples_per_second=32 / compute)
        run = simulated(VirtualCluster(gpu="cpu"), model=model, kvstore="allreduce", steps=4)

        trial = Trial(f"a run of 2 workers, with workers={workers} and networks={networks}")
        got = trial.call(answer, run, workers, list(networks))
        perfect = workers * run.what_if(workers=1).throughput
        reached = {each: run.what_if(workers=workers, network=each).throughput / perfect for each in networks}
        expected = next((network for network, share in reached.items() if share >= _GOAL), None)
        if not (isinstance(got, str | None) and got == expected):
            listed = ", ".join(f"{share:.0%} on {network}" for network, share in reached.items())
            hint = f"Of {workers} times the throughput of one worker alone, they reach {listed}."
            trial.fail(shown(expected), shown(got), hint)
