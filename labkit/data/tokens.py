"""A language model's data: one long row of tokens, cut into windows in which each predicts the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from labkit.config.transformers import BYTE_VALUES
from labkit.data.dataset import Dataset
from labkit.data.split import Split
from labkit.data.token_arrays import HeldTokens, TokenArray
from labkit.data.token_sources import Corpus, read_corpus
from labkit.device import Array
from labkit.errors import ConfigError, DataError

_HELD_OUT = 0.1  # of a set with no validation part of its own
_MOST_HELD_OUT = 500_000  # tokens; more would slow validation and hardly change its result


@dataclass
class Windows(Split):
    """The samples in the tokens from `start` to `stop`, with the shards laid end to end.

    A sample is seq_len + 1 tokens. Its last is the first of the next, so no token is a target twice.

    >>> windows = load_tokens(np.arange(8), validation=0, seq_len=3, vocab=8).train
    >>> inputs, targets = windows.batch(np.arange(windows.length))
    >>> inputs.tolist(), targets.tolist()
    ([[0, 1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5, 6]])
    """

    shards: Sequence[TokenArray]
    start: int
    stop: int
    seq_len: int

    def __post_init__(self) -> None:
        self.is_held = all(isinstance(shard, HeldTokens) for shard in self.shards)
        self._edges = np.cumsum([0, *(shard.length for shard in self.shards)], dtype="int64")

    @classmethod
    def of(cls, shards: Sequence[TokenArray], seq_len: int) -> "Windows":
        return cls(shards, 0, sum(shard.length for shard in shards), seq_len)

    @property
    def tokens(self) -> int:
        return self.stop - self.start

    @property
    def length(self) -> int:
        return max(self.tokens - 1, 0) // self.seq_len

    def batch(self, rows: Array, entropy: tuple[int, ...] = (0,)) -> tuple[Array, Array]:
        firsts = self.start + np.asarray(rows, "int64") * self.seq_len
        windows = self._read(firsts[:, None] + np.arange(self.seq_len + 1))  # (rows, seq_len + 1)
        return windows[:, :-1].copy(), windows[:, 1:].copy()

    def identity(self) -> str:
        return f"{[shard.identity for shard in self.shards]} {self.start} {self.stop} {self.seq_len}"

    def _read(self, places: Array) -> Array:
        tokens = np.empty(places.shape, "int32")
        owners = np.searchsorted(self._edges, places, side="right") - 1
        for owner in np.unique(owners):
            owned = owners == owner
            tokens[owned] = self.shards[owner].open()[places[owned] - self._edges[owner]]
        return tokens


def load_tokens(dataset: Any, validation: Any, seq_len: int, vocab: int | None) -> Dataset:
    """Find, read and split the tokens that the settings `dataset` and `validation` name.

    `vocab` is the model's, or None if the data is to decide it.
    """
    corpus = read_corpus("dataset", dataset, vocab)
    if not corpus.train:
        raise DataError(f"{corpus.name} has token files for validation, but none with train in its name.")
    notes = list(corpus.notes)
    train = Windows.of(corpus.train, seq_len)
    _check_length(train, corpus.name)

    if validation is None and corpus.validation:
        held_out: Windows | None = _validation_windows(corpus, seq_len)
    elif validation is None:
        train, held_out = _hold_out(train, _default_held_out(train.tokens, notes), corpus.name)
    elif not isinstance(validation, Real):
        other = read_corpus("validation", validation, vocab)
        _check_alike(corpus, other)
        notes += [f"For validation: {note}" for note in other.notes]
        held_out = _validation_windows(other, seq_len)
    elif fraction := _checked_fraction(validation):
        train, held_out = _hold_out(train, round(train.tokens * fraction), corpus.name)
    else:
        held_out = None

    if corpus.is_text:
        vocab = _text_vocab(vocab)
    elif vocab is None:
        vocab = 1 + max(shard.largest for part in (train, held_out) if part for shard in part.shards)
        notes.append(f"vocab is taken to be {vocab:,}, which is the largest token plus one.")
    return Dataset(train, held_out, classes=[], notes=notes, vocab=vocab, is_text=corpus.is_text)


def _validation_windows(corpus: Corpus, seq_len: int) -> Windows:
    windows = Windows.of(corpus.validation or corpus.train, seq_len)
    _check_length(windows, f"The part of {corpus.name} for validation")
    return windows


def _default_held_out(tokens: int, notes: list[str]) -> int:
    """How many tokens to hold out. If that is less than usual, it is added to `notes`."""
    held = round(tokens * _HELD_OUT)
    if held <= _MOST_HELD_OUT:
        return held
    notes.append(f"Only the last {_MOST_HELD_OUT:,} tokens are held out. For more, set validation=0.1.")
    return _MOST_HELD_OUT


def _hold_out(whole: Windows, held: int, name: str) -> tuple[Windows, Windows]:
    """The end is held out, and not windows drawn at random, whose neighbours would give them away."""
    cut = whole.stop - held
    train, held_out = replace(whole, stop=cut), replace(whole, start=cut)
    if not (train.length and held_out.length):
        raise DataError(
            f"{name} has too few tokens: {train.tokens:,} to train on and {held:,} to validate on, where "
            f"each part needs seq_len + 1 = {whole.seq_len + 1:,}. Lower seq_len, or set validation=0."
        )
    return train, held_out


def _checked_fraction(validation: Real) -> float:
    fraction = float(validation)
    if not 0 <= fraction < 1:
        raise ConfigError(f"validation={validation} is not valid: a fraction is at least 0 and below 1.")
    return fraction


def _check_length(windows: Windows, name: str) -> None:
    if not windows.length:
        raise DataError(
            f"{name} has too few tokens: {windows.tokens:,}, where one sample needs "
            f"seq_len + 1 = {windows.seq_len + 1:,}. Give more, or lower seq_len."
        )


def _check_alike(train: Corpus, validation: Corpus) -> None:
    if train.is_text != validation.is_text:
        text, tokens = (train, validation) if train.is_text else (validation, train)
        raise DataError(
            f"{text.name} is text and {tokens.name} is tokens, so their numbers mean different things. "
            "Give dataset and validation in the same form."
        )


def _text_vocab(vocab: int | None) -> int:
    if vocab is not None and vocab < BYTE_VALUES:
        raise ConfigError(f"vocab={vocab} is too small for text, whose tokens are bytes. Use {BYTE_VALUES}.")
    return vocab or BYTE_VALUES
