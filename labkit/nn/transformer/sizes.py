"""The twins of `arithmetic` and `vocabulary` for phantom arrays. They give only the shapes of their results.

So a `Profile` runs the same blocks as a real model, and makes the same collectives and saves the same bytes.
"""

import math
from typing import Any

from labkit.device import Array, Phantom
from labkit.nn.model import Pass
from labkit.nn.tensor_group import TensorGroup
from labkit.nn.weights import Weights


def _like(x: Array, columns: int | None = None) -> Phantom:
    """A new array, even if it has the same shape, since each counts as memory."""
    return Phantom((len(x), columns or x.shape[1]), x.dtype)


def add(x: Array, y: Array) -> Array:
    return _like(x)


def linear(w: Weights, name: str, x: Array, with_bias: bool = True) -> Array:
    return _like(x, w.shape_of(f"{name}.weight")[0])


def linear_backward(w: Weights, name: str, x: Array, dy: Array) -> Array:
    w.add_product(f"{name}.weight", dy, x)
    if f"{name}.bias" in w:
        w.add_gradient(f"{name}.bias", Phantom(dy.shape[1], "float32"))
    return _like(x)


def norm(w: Weights, name: str, x: Array, centres: bool) -> tuple[Array, tuple[Array, Array]]:
    return _like(x), (_like(x), Phantom((len(x), 1), "float32"))


def norm_backward(
    w: Weights, name: str, saved: tuple[Array, Array], dy: Array, centres: bool
) -> tuple[Array, Array]:
    return _like(dy), Phantom((1 + centres, dy.shape[1]), "float32")


def gelu(x: Array) -> tuple[Array, Array]:
    return _like(x), _like(x)


def gelu_backward(slope: Array, dy: Array) -> Array:
    return _like(dy)


def gate(g: Array, x: Array) -> Array:
    return _like(x)


def gate_backward(g: Array, x: Array, dy: Array) -> tuple[Array, Array]:
    return _like(g), _like(x)


def rotate(x: Array, length: int, head_size: int, back: bool = False) -> Array:
    return _like(x)


def attention_weights(q: Array, k: Array, length: int, head_size: int) -> Array:
    return Phantom(
        (len(q) // length, k.shape[1] // head_size, q.shape[1] // k.shape[1], length, length), q.dtype
    )


def attend(p: Array, v: Array, head_size: int) -> Array:
    return _like(v, v.shape[1] * p.shape[2])


def attention_backward(
    q: Array, k: Array, v: Array, p: Array, dy: Array, head_size: int
) -> tuple[Array, ...]:
    return _like(q), _like(k), _like(v)


def look_up(w: Weights, tokens: Array, words: range, with_positions: bool) -> Array:
    return Phantom((tokens.size, w.shape_of("tokens.weight")[1]), w.dtype)


def look_up_backward(w: Weights, tokens: Array, words: range, dy: Array) -> None:
    pass


def cross_entropy(scores: Array, run: Pass, vocab: int, tensor: TensorGroup) -> tuple[Any, Array]:
    tensor.stack(Phantom((3, len(scores)), "float32"))
    return math.nan, Phantom(scores.shape, "float32")


def scaled(dscores: Array, scale: float, dtype: Any) -> Array:
    return dscores.astype(dtype)
