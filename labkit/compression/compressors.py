"""Ways to make a gradient smaller on the wire. Each works on one float32 tensor at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np

from labkit.device import Array, Shape, namespace
from labkit.errors import ConfigError, check_choice, did_you_mean


class Compressor:
    """Subclass it, and pass one as `compression=`."""

    error_feedback = True
    """Whether what `decode` failed to give back is added to the next gradient, so that nothing is lost."""

    _log: Callable[[str, float], None] | None = None

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        """Return `x` as an array of `wire_size(x.shape)` bytes. `state` is this tensor's own, and lasts."""
        raise NotImplementedError

    def decode(self, packed: Array, shape: Shape) -> Array:
        """From those bytes, as uint8, make an array of as many values as `shape` has."""
        raise NotImplementedError

    def wire_size(self, shape: Shape) -> int:
        """The bytes that a tensor of this shape takes. By default, found by encoding one."""
        log, self._log = self._log, None
        try:
            return self.encode(np.ones(shape, "float32"), {}).nbytes
        finally:
            self._log = log

    def log(self, name: str, value: float) -> None:
        """Add a number to the run's `metrics` table."""
        if self._log:
            self._log(name, value)

    def _to_meta(self) -> dict[str, Any]:
        """How servers are told of it. Code is never sent: a user's own reaches them with the job."""
        return {"type": "own"}


@dataclass
class _BuiltIn(Compressor):
    name: ClassVar[str]

    def _to_meta(self) -> dict[str, Any]:
        if type(self) is not COMPRESSORS[self.name]:
            return super()._to_meta()
        return {"type": self.name} | {field.name: getattr(self, field.name) for field in fields(self)}


class Narrowing(_BuiltIn):
    """Two bytes a value. It treats every value alike, so chunks can be packed separately."""

    error_feedback = False

    def wire_size(self, shape: Shape) -> int:
        return 2 * math.prod(shape)


class Float16(Narrowing):
    """IEEE half precision: 11 significant bits, and nothing above 65,504."""

    name = "fp16"

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        return x.astype("float16")

    def decode(self, packed: Array, shape: Shape) -> Array:
        return packed.view("float16").astype("float32")


class BFloat16(Narrowing):
    """The upper half of a float32: all of its range, but 8 significant bits."""

    name = "bf16"

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        bits = x.view("uint32")
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16")  # to nearest, ties to even

    def decode(self, packed: Array, shape: Shape) -> Array:
        return (packed.view("uint16").astype("uint32") << 16).view("float32")


@dataclass
class TwoBit(_BuiltIn):
    """MXNet's: send +threshold, -threshold or nothing for each value. Four values take a byte."""

    name = "2bit"
    threshold: float = 0.01

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        xp, x = namespace(x), x.reshape(-1)
        return xp.packbits(xp.concatenate([x >= self.threshold, x <= -self.threshold]))

    def decode(self, packed: Array, shape: Shape) -> Array:
        n, bits = math.prod(shape), namespace(packed).unpackbits(packed)
        return (bits[:n].astype("float32") - bits[n : 2 * n]) * self.threshold

    def wire_size(self, shape: Shape) -> int:
        return math.ceil(math.prod(shape) / 4)


class OneBit(_BuiltIn):
    """Each value's sign, and the tensor's mean magnitude.

    Karimireddy et al., "Error Feedback Fixes SignSGD and other Gradient Compression Schemes" (2019).
    """

    name = "1bit"

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        xp = namespace(x)
        magnitude = xp.abs(x).mean(keepdims=True).reshape(1)
        return xp.concatenate([magnitude.view("uint8"), xp.packbits(x.reshape(-1) >= 0)])

    def decode(self, packed: Array, shape: Shape) -> Array:
        positive = namespace(packed).unpackbits(packed[4:])[: math.prod(shape)]
        return (2 * positive.astype("float32") - 1) * packed[:4].view("float32")

    def wire_size(self, shape: Shape) -> int:
        return 4 + math.ceil(math.prod(shape) / 8)


@dataclass
class TopK(_BuiltIn):
    """Only the largest `ratio` of the values, each with its position: eight bytes for each one kept.

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory" (2018).
    """

    name = "topk"
    ratio: float = 0.05

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        xp, kept, x = namespace(x), self._kept(x.shape), x.reshape(-1)
        positions = xp.argpartition(xp.abs(x), -kept)[-kept:]
        return xp.concatenate([positions.astype("uint32"), x[positions].view("uint32")])

    def decode(self, packed: Array, shape: Shape) -> Array:
        positions, values = packed.view("uint32").reshape(2, -1)
        x = namespace(packed).zeros(math.prod(shape), "float32")
        x[positions] = values.view("float32")
        return x

    def wire_size(self, shape: Shape) -> int:
        return 8 * self._kept(shape)

    def _kept(self, shape: Shape) -> int:
        return math.ceil(self.ratio * math.prod(shape))


@dataclass
class PowerSGD(_BuiltIn):
    """A matrix M as the product P·Qᵀ of two thin ones, by one power iteration from the last step's Q.

    Vectors, and matrices too small to gain, go as they are.
    Vogels, Karimireddy and Jaggi, "PowerSGD: Practical Low-Rank Gradient Compression" (2019).
    """

    name = "powersgd"
    rank: int = 2

    def factor_sizes(self, shape: Shape) -> tuple[int, int]:
        """The values in P and in Q. For a tensor that goes as it is, all are in P."""
        size = math.prod(shape)
        p, q = (
            (shape[0] * self.rank, size // shape[0] * self.rank) if len(shape) > 1 and size else (size, size)
        )
        return (p, q) if p + q < size else (size, 0)

    def left(self, m: Array, state: dict[str, Any]) -> Array:
        """P before it is made orthonormal. It is linear in M, so workers can sum theirs."""
        if "q" not in state:  # the same on every rank
            start = np.random.default_rng(0).standard_normal((m.shape[1], self.rank), "float32")
            state["q"] = namespace(m).asarray(start)
        return m @ state["q"]  # (rows, rank)

    def right(self, m: Array, p: Array) -> tuple[Array, Array]:
        """P made orthonormal, and the Q that goes with it."""
        p = namespace(p).linalg.qr(p)[0]
        return p, m.T @ p  # (columns, rank)

    def remember(self, q: Array, state: dict[str, Any]) -> None:
        """Start from `q` next time, but from no column that a zero gradient has wiped out."""
        state["q"] = namespace(q).where(q.any(axis=0), q, state["q"])

    def encode(self, x: Array, state: dict[str, Any]) -> Array:
        if not self.factor_sizes(x.shape)[1]:
            return x
        m = x.reshape(len(x), -1)
        p, q = self.right(m, self.left(m, state))
        self.remember(q, state)
        return namespace(x).concatenate([p.reshape(-1), q.reshape(-1)])

    def decode(self, packed: Array, shape: Shape) -> Array:
        values, (in_p, in_q) = packed.view("float32"), self.factor_sizes(shape)
        if not in_q:
            return values
        return values[:in_p].reshape(-1, self.rank) @ values[in_p:].reshape(-1, self.rank).T

    def wire_size(self, shape: Shape) -> int:
        return 4 * sum(self.factor_sizes(shape))


COMPRESSORS: dict[str, type[_BuiltIn]] = {
    kind.name: kind for kind in (Float16, BFloat16, TwoBit, OneBit, TopK, PowerSGD)
}
_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "threshold": (lambda value: isinstance(value, Real) and 0 < float(value) < math.inf, "a number above 0"),
    "ratio": (lambda value: isinstance(value, Real) and 0 < float(value) <= 1, "above 0 and at most 1"),
    "rank": (lambda value: isinstance(value, Integral) and int(value) >= 1, "a whole number from 1 up"),
}


def make_compressor(setting: Any) -> Compressor | None:
    """From a name, a dict with the name as its "type", or a `Compressor`."""
    if isinstance(setting, type) and issubclass(setting, Compressor):
        setting = setting()
    if isinstance(setting, Compressor):
        if type(setting).encode is Compressor.encode or type(setting).decode is Compressor.decode:
            raise ConfigError(f"compression: {type(setting).__name__} must define both encode and decode.")
        return setting
    arguments = dict(setting) if isinstance(setting, dict) else {"type": setting}
    if (name := arguments.pop("type", "")) in (None, "none"):
        return None
    check_choice("compression", name, COMPRESSORS)
    known = [field.name for field in fields(COMPRESSORS[name])]
    for argument, value in arguments.items():
        if argument not in known:
            raise ConfigError(
                f"compression: {name!r} has no argument {argument!r}.{did_you_mean(argument, known)}"
            )
        if not _VALID[argument][0](value):
            raise ConfigError(f"compression: {argument}={value!r} should be {_VALID[argument][1]}.")
        arguments[argument] = int(value) if argument == "rank" else float(value)
    return COMPRESSORS[name](**arguments)


def compressor_from_meta(meta: dict[str, Any], own: Compressor | None) -> Compressor:
    compressor = own if meta["type"] == "own" else make_compressor(meta)
    if compressor is None:
        raise ConfigError(
            "The servers lack the code of this Compressor; pass it as compression= to spmd too."
        )
    return compressor
