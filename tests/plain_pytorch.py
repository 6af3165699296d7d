"""The oracle for PyTorch work: one process, the whole batch, and none of labkit's training code."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from helpers import VIRTUAL
from torch.nn.functional import cross_entropy

import labkit

RNG = np.random.default_rng(5)
X = RNG.standard_normal((30, 5)).astype("float32")
Y = np.repeat([0, 1, 2], [17, 9, 4])
PAIRS = list(zip(torch.from_numpy(X), torch.from_numpy(Y), strict=True))


class Plain(NamedTuple):
    state: dict
    losses: list


def made(make, seed=0):
    torch.manual_seed(seed)
    return make()


def mlp(*middle, outputs=3):
    nn = torch.nn
    return nn.Sequential(nn.Linear(5, 7), *middle, nn.Tanh(), nn.Linear(7, outputs))


def batches(samples, size, collate=torch.utils.data.default_collate, seed=0):
    """In the order that docs/pytorch.md gives."""
    for epoch in itertools.count():
        order = np.random.default_rng([seed, epoch]).permutation(len(samples))
        for start in range(0, len(order), size):
            yield collate([samples[row] for row in order[start : start + size].tolist()])


def plainly(module, batches, steps, loss=cross_entropy, forward=None, optimizer=None, clip=None, after=None):
    made = optimizer(module) if optimizer else torch.optim.SGD(module.parameters(), 0.1, momentum=0.9)
    optimizer, scheduler = made if isinstance(made, tuple) else (made, None)
    losses = []
    for step, batch in enumerate(itertools.islice(batches, steps)):
        optimizer.zero_grad()
        value = forward(module, batch) if forward else loss(module(batch[0]), batch[1])
        value = value[0] if isinstance(value, tuple) else value
        value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
        if after:
            after(step, module, optimizer)
        losses.append(value.item())
    return Plain(module.state_dict(), losses)


def train(module, dataset=(X, Y), **settings):
    """With the defaults of `plainly`. Batches of 14, 14 and 2 leave one of three workers with no sample."""
    usual = {"kvstore": "allreduce", "workers": 3, "global_batch_size": 14, "steps": 5, "validation": 0}
    usual |= {"bucket_mb": 0, "cluster": VIRTUAL} | (
        {} if callable(settings.get("optimizer")) else {"lr": 0.1}
    )
    return labkit.train(model=module, dataset=dataset, **usual | settings)


def loss_curve(run):
    steps = run.steps.assign(total=lambda rows: rows.loss * rows.samples).groupby("step")
    return (steps.total.sum() / steps.samples.sum()).tolist()


def assert_same(run, plain, tolerance=2e-5):
    torch.testing.assert_close(run.state_dict(), dict(plain.state), atol=tolerance, rtol=tolerance)
    curve = loss_curve(run)
    np.testing.assert_allclose(curve, plain.losses[-len(curve) :], atol=tolerance, rtol=tolerance)


def check(make, samples=PAIRS, dataset=None, tolerance=2e-5, **settings):
    """Train a module both ways, and return the run. `dataset` is the form in which labkit gets `samples`."""
    dataset = dataset or ((X, Y) if samples is PAIRS else samples)
    run = train(made(make), dataset, **settings)
    config = run.config
    shared = {name: settings[name] for name in ("loss", "forward", "optimizer") if settings.get(name)}
    ordered = batches(samples, config.global_batch_size, config.collate or torch.utils.data.default_collate)
    assert_same(run, plainly(made(make), ordered, config.steps, clip=config.clip_norm, **shared), tolerance)
    return run
