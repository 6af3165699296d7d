"""Reading a run's spans: lessons 1 and 8."""

from collections import Counter
from numbers import Integral
from typing import Any

from numpy.random import Generator

from labkit.config.cluster import VirtualCluster
from labkit.config.straggler import Straggler
from labkit.course.mysteries import planted
from labkit.course.on_ranks import simulated
from labkit.course.trial import Answer, Trial, shown
from labkit.runs.profile import Profile

_MYSTERIES = (1, 2, 5)  # the seeds that lesson 8 shows
_PHASES = ("data", "forward", "backward", "copy")


def seconds_in(rng: Generator, answer: Answer) -> None:
    workers, steps = 3, int(rng.integers(4, 9))
    late = Straggler(rank=int(rng.integers(workers)), phase="data", delay=rng.uniform(0.01, 0.1))
    run = simulated(
        VirtualCluster(jitter=0.2), workers=workers, steps=steps, stragglers=[late], seed=_seed(rng)
    )
    totals: Counter[Any] = Counter()
    for span in run.spans.to_dict("records"):
        totals[span["role"], span["rank"], span["phase"]] += span["end"] - span["start"]

    hints = {
        "forward": "Add up end - start, over only the rows of this rank and this phase.",
        "data": "Ranks differ in this run. Keep only the rows of this one: spans['rank'], not spans.rank.",
        "wait": "A step can have several spans of one phase, and each of them counts.",
        "update": "Updates are the work of server 0, and not of worker 0. Look at the role column.",
    }
    for phase, hint in hints.items():
        for rank in range(workers):
            trial = Trial(f"rank {rank} and phase {phase!r}, in a run of {workers} workers and {steps} steps")
            trial.expect_close(trial.call(answer, run, rank, phase), totals["worker", rank, phase], hint)


def mysteries(rng: Generator, answer: Answer) -> None:
    """The student has read these runs, so the message must not give their faults away."""
    for seed in _MYSTERIES:
        trial = Trial.of_call(answer, seed=seed)
        got = trial.call(answer, seed)
        if not (isinstance(got, tuple | list) and len(got) == 2):
            trial.fail("a pair, such as ('straggler', 3)", shown(got), "Return the bottleneck and its rank.")
        bottleneck, rank = planted(seed)
        if got[0] != bottleneck:
            hint = f"In mystery {seed}, find the grey waits. Who or what is still busy during them?"
            trial.fail("another bottleneck", shown(got), hint)
        if got[1] != rank:
            hint = "The bottleneck is right. Give the number of the row that differs, or None if none does."
            trial.fail("another rank", shown(got), hint)


def find_straggler(rng: Generator, answer: Answer) -> None:
    for phase in _PHASES:
        workers = int(rng.integers(4, 9))
        slow: Any = {"rank": int(rng.integers(workers)), "phase": phase, "delay": rng.uniform(0.04, 0.1)}
        story = f"rank {slow['rank']} loses {slow['delay'] * 1e3:.0f} ms a step in {phase}"
        hint = (
            "Any phase of a worker's own work can be the slow one. The straggler is the one that waits least."
        )
        _expect_rank(rng, answer, story, slow["rank"], hint, workers, "100gbe", [Straggler(**slow)])

    hint = "Some rank always waits least. Is it ahead of the others by as much as 20 ms a step?"
    _expect_rank(rng, answer, "nothing is wrong", None, hint, 6, "100gbe", [])
    hint = "Long waits that all ranks share are the network's doing. Compare the ranks with each other."
    _expect_rank(rng, answer, "the network is slow", None, hint, 5, "1gbe", [])


def _expect_rank(
    rng: Generator,
    answer: Answer,
    story: str,
    expected: int | None,
    hint: str,
    workers: int,
    network: str,
    stragglers: list[Straggler],
) -> None:
    steps = int(rng.integers(8, 40))
    run = simulated(
        VirtualCluster(network=network, jitter=0.03),
        model=Profile(megabytes=20, samples_per_second=320),  # a step computes for 0.1 s
        kvstore="allreduce",
        workers=workers,
        steps=steps,
        stragglers=stragglers,
        seed=_seed(rng),
    )
    trial = Trial(f"the spans of {workers} workers over {steps} steps, in which {story}")
    got = trial.call(answer, run.spans)
    if not (isinstance(got, Integral | None) and got == expected):
        trial.fail(shown(expected), shown(got), hint)


def _seed(rng: Generator) -> int:
    return int(rng.integers(1 << 30))
