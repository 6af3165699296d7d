"""Small neural networks for NumPy and CuPy, with each derivative written out under its forward pass."""

from labkit.nn.layers import Dense, Dropout, ReLU
from labkit.nn.network import Sequential
from labkit.nn.spatial import BatchNorm, Conv, GlobalAvgPool, MaxPool, Residual
from labkit.nn.zoo import mlp

__all__ = [
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "GlobalAvgPool",
    "MaxPool",
    "ReLU",
    "Residual",
    "Sequential",
    "mlp",
]
