"""On a real card: run the GPU tests, then time an MLP beside PyTorch.

    python -m pip install ".[cuda12,test]" torch
    python benchmarks/gpu.py

`--cpu` skips the tests and times both on one core, to try the script where there is no card.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import labkit
from labkit.data.sources import load_dataset
from labkit.device import gpus

BATCH, STEPS, WARM_UP, ROUNDS = 256, 200, 10, 5


def with_pytorch(device):
    """The same work as labkit's step: gather a batch on the host, copy it over, and read the loss."""
    data, nn = load_dataset("dummy").train, torch.nn
    layers = (
        nn.Flatten(),
        nn.Linear(784, 1024),
        nn.ReLU(),
        nn.Linear(1024, 1024),
        nn.ReLU(),
        nn.Linear(1024, 10),
    )
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, fused=True)
    for step in range(STEPS):
        if step == WARM_UP:
            start = time.perf_counter()
        x, y = (
            torch.from_numpy(a).to(device) for a in data.batch(torch.randint(len(data), (BATCH,)).numpy())
        )
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        assert loss.item() < 10
    return BATCH * (STEPS - WARM_UP) / (time.perf_counter() - start)


def with_labkit(device):
    settings = {
        "model": "mlp-wide",
        "dataset": "dummy",
        "validation": 0,
        "kvstore": "allreduce",
        "workers": 1,
    }
    run = labkit.train(device=device, batch_size=BATCH, steps=STEPS, lr=0.01, **settings)
    assert run.steps.loss.iloc[-1] < run.steps.loss.iloc[0]
    return run.throughput


def main(on_cpu):
    failed = 0
    if not on_cpu:
        if not (gpus() and torch.cuda.is_available()):
            return "This needs a GPU that both CuPy and PyTorch can use."
        import cupy

        print(f"{', '.join(gpus().values())}; CuPy {cupy.__version__}; PyTorch {torch.__version__}")
        failed = subprocess.call(
            [sys.executable, "-m", "pytest", "-m", "gpu"], cwd=Path(__file__).parent.parent
        )
    torch.set_num_threads(1)
    theirs, ours = ("cpu", "cpu") if on_cpu else ("cuda", "gpu")
    ratios = [with_labkit(ours) / with_pytorch(theirs) for _ in range(ROUNDS)]
    print(
        f"One worker on the {ours}: labkit runs at {statistics.median(ratios):.2f}x PyTorch's speed", end=""
    )
    print(f" ({min(ratios):.2f} to {max(ratios):.2f} over {ROUNDS} rounds)")
    return failed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["LABKIT_RUNS"]:
        sys.exit(main("--cpu" in sys.argv))
