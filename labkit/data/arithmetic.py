"""`"arithmetic"`: every sum of two numbers below 100, as lines of text such as `37+58=95`."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from labkit.config.transformers import BYTE_VALUES
from labkit.data.dataset import Dataset, hold_out
from labkit.data.split import Split
from labkit.device import Array
from labkit.errors import ConfigError

NAME = "arithmetic"
_LIMIT = 100
_HELD_OUT = 0.1
_LONGEST_LINE = len("99+99=198\n")


@dataclass
class Sums(Split):
    """Each sample starts with a sum of its own, and is filled up with others from the same set."""

    windows: Array  # (samples, seq_len + 1) bytes
    answers: Array | None  # which targets are the first sum's answer, if that is what is scored
    is_held = True

    @classmethod
    def of(cls, lines: list[bytes], seq_len: int, marks_answers: bool) -> "Sums":
        rng = np.random.default_rng(0)
        following = rng.integers(len(lines), size=(len(lines), seq_len // len("0+0=0\n") + 1))
        texts = [
            b"".join([line, *(lines[each] for each in more)])
            for line, more in zip(lines, following, strict=True)
        ]
        windows = np.array([list(text[: seq_len + 1]) for text in texts], "uint8")
        places = np.arange(1, seq_len + 1)  # of the targets
        answers = np.array([(places > line.index(b"=")) & (places < len(line)) for line in lines])
        return cls(windows, answers if marks_answers else None)

    @property
    def length(self) -> int:
        return len(self.windows)

    def batch(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> tuple[Array, ...]:
        windows = self.windows[rows].astype("int32")
        marks = () if self.answers is None else (self.answers[rows],)
        return windows[:, :-1], windows[:, 1:], *marks

    def identity(self) -> str:
        return f"{NAME} {self.windows.shape} {self.answers is None}"


def arithmetic(validation: Any, seq_len: int, vocab: int | None) -> Dataset:
    """No sum that is held out is anywhere in the training set."""
    if not (validation is None or isinstance(validation, Real)):
        raise ConfigError(f"With dataset='{NAME}', validation is the share of the sums to hold out.")
    if seq_len < _LONGEST_LINE - 1 or (vocab or BYTE_VALUES) < BYTE_VALUES:
        raise ConfigError(
            f"dataset='{NAME}' needs a model with seq_len={_LONGEST_LINE - 1} or more, and a vocab of "
            f"at least {BYTE_VALUES}. Change those, or give another dataset."
        )
    lines = [f"{a}+{b}={a + b}\n".encode() for a in range(_LIMIT) for b in range(_LIMIT)]
    kept, held = hold_out(len(lines), _HELD_OUT if validation is None else float(validation))
    train = Sums.of([lines[row] for row in kept], seq_len, marks_answers=False)
    held_out = Sums.of([lines[row] for row in held], seq_len, marks_answers=True) if len(held) else None
    return Dataset(train, held_out, classes=[], vocab=vocab or BYTE_VALUES, is_text=True)
