"""A run's weights, as PyTorch takes them."""

import torch

from labkit.device import Array


def as_tensors(weights: dict[str, Array]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in weights.items()}
