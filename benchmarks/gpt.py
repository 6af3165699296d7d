"""The built-in GPT's speed beside eager PyTorch's, and the memory that sharding really saves.

Run it on a quiet machine. Speeds are ratios within a round, each on one core.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
import torch
from torch import nn
from torch.nn import functional

import labkit

VOCAB = 256
# The layers, the width, the heads and the length; then the batch, and the steps that are timed.
SPEED_CASES = [((4, 64, 4, 32), 32, 40), ((4, 128, 4, 128), 8, 20), ((6, 384, 6, 256), 2, 8)]
LARGE = (12, 512, 8, 16)
WARM_UP = 3
TOKENS = np.random.default_rng(0).integers(VOCAB, size=200_000)


class Layer(nn.Module):
    def __init__(self, hidden, heads):
        super().__init__()
        self.heads = heads
        self.into_attention = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, 3 * hidden))
        self.out = nn.Linear(hidden, hidden)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden),
            nn.Linear(hidden, 4 * hidden),
            nn.GELU("tanh"),
            nn.Linear(4 * hidden, hidden),
        )

    def forward(self, x):
        q, k, v = self.into_attention(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, layers, hidden, heads, length):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(VOCAB, hidden))
        self.positions = nn.Parameter(0.02 * torch.randn(length, hidden))
        self.body = nn.Sequential(*(Layer(hidden, heads) for _ in range(layers)), nn.LayerNorm(hidden))

    def forward(self, tokens):
        return self.body(functional.embedding(tokens, self.tokens) + self.positions) @ self.tokens.T


def step_in_pytorch(sizes, batch, steps):
    model = Gpt(*sizes)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    seconds = []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        windows = torch.randint(VOCAB, (batch, sizes[-1] + 1))
        optimizer.zero_grad()
        functional.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten()).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])


def launch(sizes, **settings):
    model = labkit.nn.gpt(
        **dict(zip(("layers", "hidden", "heads", "seq_len"), sizes, strict=True)), vocab=VOCAB
    )
    return labkit.launch(model=model, dataset=TOKENS, validation=0, optimizer="adamw", lr=1e-3, **settings)


def step_in_labkit(sizes, batch, steps):
    run = launch(sizes, workers=1, kvstore="allreduce", batch_size=batch, steps=WARM_UP + steps).wait()
    return (run.steps.end - run.steps.start)[WARM_UP:].median()


def compare_speeds(rounds):
    torch.set_num_threads(1)
    for case in SPEED_CASES:
        ratios = [step_in_pytorch(*case) / step_in_labkit(*case) for _ in range(rounds)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"PyTorch's time over labkit's for {case[:2]}: {statistics.median(ratios):.2f} ({spread})")


def memory_of_four_workers(sizes, kvstore):
    """The mean of what the system measures and of what labkit counts. A page that is shared counts once."""
    run = launch(sizes, workers=4, kvstore=kvstore, batch_size=1, steps=10**6)
    while len(run.steps) < 4 * WARM_UP and run.status in ("queued", "running"):
        time.sleep(0.2)
    infos = [process.memory_full_info() for process in psutil.Process().children(recursive=True)]
    run.stop()
    return sum(getattr(info, "pss", info.uss) for info in infos) / 4, run.wait().peak_memory


def added_by_large_model(kvstore):
    idle, _ = memory_of_four_workers((1, 8, 1, 16), kvstore)
    measured, counted = memory_of_four_workers(LARGE, kvstore)
    return measured - idle, counted


def compare_memory():
    """Each store gets a process and a cluster of its own, as malloc keeps what it has once had."""
    stores = ["allreduce", "zero", "zero2", "fsdp"]
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for kvstore, (measured, counted) in zip(stores, pool.map(added_by_large_model, stores), strict=True):
            print(f"{kvstore}: {measured / 1e6:.0f} MB measured, {counted / 1e6:.0f} MB counted")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LABKIT_RUNS"] = folder
        if arguments.only != "speed":
            compare_memory()
        if arguments.only != "memory":
            compare_speeds(arguments.rounds)


if __name__ == "__main__":
    main()
