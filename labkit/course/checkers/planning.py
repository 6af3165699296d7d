"""A large run on paper, and then on the virtual clock: lesson 14."""

from typing import Any

from numpy.random import Generator

from labkit.config.cluster import VirtualCluster
from labkit.course.on_ranks import simulated
from labkit.course.trial import Answer, Trial, expect_result, shown
from labkit.errors import ConfigError, OutOfMemory
from labkit.runs.profile import Profile

_CLUSTER = VirtualCluster(gpu="h100", gpus_per_host=8, network="infiniband", bandwidth="800 Gbit/s")
_GPUS = 96
_SEQUENCES = 192  # in a step
_JOB = {
    "workers": _GPUS,
    "global_batch_size": _SEQUENCES,
    "dtype": "bfloat16",
    "optimizer": "adamw",
    "steps": 2,
}
_MOST_SECONDS = 11.5  # a step, as the exercise asks
_CHOICES = (
    "kvstore",
    "shard_size",
    "tensor_parallel",
    "sequence_parallel",
    "pipeline_parallel",
    "schedule",
    "virtual_stages",
    "balance_stages",
    "accumulate",
)


def count_parameters(rng: Generator, answer: Answer) -> None:
    """The judge is labkit's own model of that shape, less its norms."""
    for group in 1, 4, 8:
        layers, kv_heads = int(rng.integers(2, 7)), int(rng.integers(2, 5))
        heads = group * kv_heads
        hidden, ffn, vocab = 64 * heads, 64 * int(rng.integers(20, 60)), 1000 * int(rng.integers(5, 50))
        sizes = {"layers": layers, "hidden": hidden, "ffn": ffn, "vocab": vocab, "heads": heads}
        model = Profile.transformer(**sizes, kv_heads=kv_heads, seq_len=128, gated=True, tied=False)
        matrices = model.parameters - (2 * layers + 1) * hidden
        hint = "A layer has four matrices for attention and three for its MLP. Two more have vocab rows."
        if group > 1:
            hint = "With fewer kv_heads than heads, the matrices for keys and values are that much narrower."
        expect_result(answer, matrices, hint, 0.001, **sizes, kv_heads=kv_heads)


def step_seconds(rng: Generator, answer: Answer) -> None:
    for _ in range(4):
        parameters, tokens = int(rng.integers(1, 400)) * 10**9, int(rng.integers(1, 99)) * 100_000
        gpus, tflops = 8 * int(rng.integers(2, 500)), int(rng.integers(100, 2000))
        mfu = round(rng.uniform(0.2, 0.6), 2)
        needed = 6 * parameters * tokens
        hint = f"The step needs {needed:.3g} operations. A GPU does tflops x 1e12 x mfu of them a second."
        expected = needed / gpus / (tflops * 1e12 * mfu)
        arguments: dict[str, Any] = {"gpus": gpus, "tflops": tflops, "mfu": mfu}
        expect_result(answer, expected, hint, parameters=parameters, tokens=tokens, **arguments)


def plan(rng: Generator, answer: Answer) -> None:
    """There are many right plans, so the student's is simulated."""
    layout = Trial.of_call(answer).call(answer)
    trial = Trial(f"Llama 2 70B on 96 H100s, with {shown(layout)}")
    if not (isinstance(layout, dict) and layout.keys() <= set(_CHOICES)):
        hint = "The job and the cluster are fixed, batch_size follows from the rest, and nothing recomputes."
        trial.fail(f"a dict with some of {', '.join(_CHOICES)}", shown(layout), hint)
    _expect_equal_micro_batches(trial, layout)
    try:
        run = simulated(_CLUSTER, model=Profile("llama2-70b"), **_JOB, **layout)
    except OutOfMemory as error:
        hint = "Cut the largest kind. Activations shrink with smaller micro-batches and wider tensor groups."
        needs = ", ".join(f"{kind} {size / 1e9:.0f} GB" for kind, size in error.needed.items())
        trial.fail("a layout that fits in 82.5 GB", needs, hint)
    except ConfigError as error:
        hint = "96 GPUs are tensor_parallel x pipeline_parallel x replicas, which share 192 samples."
        trial.fail("a layout that labkit can run", str(error), hint)

    seconds = run.config.global_batch_size / run.throughput
    if seconds > _MOST_SECONDS:
        hint = " ".join(str(run.diagnose()).splitlines())
        trial.fail(f"a step of at most {_MOST_SECONDS} s", f"{seconds:.2f} s", hint)
    print(f"It fits in {run.peak_memory / 1e9:.0f} GB a GPU, and a step takes {seconds:.2f} virtual seconds.")


def _expect_equal_micro_batches(trial: Trial, layout: dict[str, Any]) -> None:
    """labkit can run unequal ones, but the exercise asks for equal ones. Other faults are left to labkit."""
    sizes = [layout.get(name, 1) for name in ("tensor_parallel", "pipeline_parallel", "accumulate")]
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return
    tensor, stages, accumulate = sizes
    replicas, left_over = divmod(_GPUS, tensor * stages)
    if left_over:
        return
    share = _SEQUENCES // replicas
    if share % accumulate:
        hint = f"There are {replicas} replicas, so each has {share} of the {_SEQUENCES} sequences."
        trial.fail(f"an accumulate that divides {share}", str(accumulate), hint)
