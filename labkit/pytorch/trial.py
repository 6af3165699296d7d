"""Running a user's module on a small batch of zeros, to learn about it without changing it."""

import torch

from labkit.device import Shape

SAMPLES = 2  # with one, a `squeeze()` in the module would drop the batch's axis


def run_trial(module: torch.nn.Module, shape: Shape) -> Shape:
    """Run the module on samples of this shape, and return the shape of one sample's output."""
    was_training = {part: part.training for part in module.modules()}
    module.eval()  # so that batch norm keeps its running statistics
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            outputs = module(torch.zeros(SAMPLES, *shape))
    finally:
        for part, training in was_training.items():
            part.training = training
    return tuple(outputs.shape[1:])
