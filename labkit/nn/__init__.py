"""Small neural networks for NumPy and CuPy, with each derivative written out under its forward pass."""

from labkit.nn.zoo import mlp

__all__ = ["mlp"]
