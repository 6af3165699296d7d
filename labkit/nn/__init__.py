"""Small neural networks for NumPy and CuPy, with each derivative written out under its forward pass."""

from labkit.nn.layers import Dense, Dropout, ReLU
from labkit.nn.network import Sequential
from labkit.nn.normalization import BatchNorm
from labkit.nn.residual import Residual
from labkit.nn.spatial import Conv, GlobalAvgPool, MaxPool
from labkit.nn.transformer.blueprint import gpt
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
    "gpt",
    "mlp",
]
