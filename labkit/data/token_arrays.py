"""Arrays of tokens, which are held in memory or mapped from a file."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labkit.device import Array
from labkit.errors import DataError

MOST_TOKEN_VALUES = 2**31  # a batch is int32
_BLOCK = 1 << 22  # tokens that are looked at together

# The header of llm.c and modded-nanogpt is 256 int32: a magic number, a version, the count of tokens, zeros.
_HEADER_BYTES = 1024
_HEADER_DTYPES = {20240520: "<u2", 20240801: "<u4"}


class TokenArray(ABC):
    """One row of tokens, which have been read through once and are all in range."""

    name: str  # for messages
    length: int
    largest: int
    identity: str  # equal only for equal contents

    @abstractmethod
    def open(self) -> Array:
        """The tokens, which the caller should neither keep nor change."""


class HeldTokens(TokenArray):
    """Tokens in memory. Every worker gets a copy, so they are kept in the smallest type that fits."""

    def __init__(self, name: str, tokens: Array, vocab: int | None):
        _check_form(name, tokens)
        self.name = name
        self.length = len(tokens)
        self.largest = _largest(name, tokens, vocab)
        self._tokens = tokens.astype(np.min_scalar_type(self.largest))
        self.identity = f"{self._tokens.dtype} {_digest(self._tokens)}"

    def open(self) -> Array:
        return self._tokens


class TokenFile(TokenArray):
    """Tokens in a `.bin` or `.npy` file. A pickle holds the path, and each worker maps the file itself."""

    def __init__(self, file: Path, vocab: int | None):
        self.name = str(file)
        self._file = file.resolve()
        self._stamp = _stamp(file)
        if not self._stamp.size:
            raise DataError(f"{file} is empty.")
        tokens = _map_npy(file) if file.suffix.lower() == ".npy" else _map_bin(file)
        _check_form(self.name, tokens)
        self.length = len(tokens)
        self.largest = _largest(self.name, tokens, vocab)
        self._dtype = tokens.dtype
        self._offset = tokens.offset
        self._digest = _digest(tokens)
        # With the path, because a worker that keeps an equal set would go on reading that set's file.
        self.identity = f"{self._file} {self._dtype} {self._digest}"

    def open(self) -> Array:
        """A new map each time, as in nanoGPT, so that neither pages nor open files pile up."""
        try:
            self._check_unchanged()
            return self._map()
        except OSError as error:
            raise DataError(
                f"{self._file} cannot be read: {error.strerror}. "
                "Every worker needs the token files at the same path."
            ) from None

    def _map(self) -> Array:
        return np.memmap(self._file, self._dtype, "r", self._offset, (self.length,))

    def _check_unchanged(self) -> None:
        stamp = _stamp(self._file)
        if stamp == self._stamp:
            return
        # A true copy on another host has another date, so the contents decide.
        if stamp.size != self._stamp.size or _digest(self._map()) != self._digest:
            raise DataError(f"{self._file} has changed since the run began, or differs between hosts.")
        self._stamp = stamp


class _Stamp(NamedTuple):
    size: int
    modified: int


def _stamp(file: Path) -> _Stamp:
    status = file.stat()
    return _Stamp(status.st_size, status.st_mtime_ns)


def _map_npy(file: Path) -> Array:
    try:
        return np.lib.format.open_memmap(file, mode="r")
    except (ValueError, EOFError) as error:
        raise DataError(f"{file} is not a whole .npy file of numbers ({error}).") from None


def _map_bin(file: Path) -> Array:
    size = file.stat().st_size
    header = np.fromfile(file, "<i4", count=min(3, size // 4)).tolist()
    if len(header) < 3 or header[0] not in _HEADER_DTYPES:
        return _map_without_header(file, size)
    magic, _version, count = header
    dtype = np.dtype(_HEADER_DTYPES[magic])
    if count < 1:
        raise DataError(f"{file} has a header and no tokens.")
    expected = _HEADER_BYTES + count * dtype.itemsize
    if size != expected:
        raise DataError(f"{file} has {size:,} bytes, but its header's {count:,} tokens need {expected:,}.")
    return np.memmap(file, dtype, "r", _HEADER_BYTES)


def _map_without_header(file: Path, size: int) -> Array:
    if size % 2:
        raise DataError(f"{file} has an odd number of bytes ({size:,}), so it is not a file of uint16.")
    tokens = np.memmap(file, "<u2", "r")
    if _are_halves(tokens[:4096]):
        raise DataError(
            f"{file} seems to hold tokens of 32 or 64 bits, but a .bin without a header is read as uint16. "
            "Save them with numpy.save, which records their type."
        )
    return tokens


def _are_halves(numbers: Array) -> bool:
    """Read as uint16, wider tokens show as pairs, of which the high half is always next to nothing."""
    low, high = numbers[0::2], numbers[1::2]
    return len(high) >= 64 and high.max() < 4 and low.max() >= 16


def _check_form(name: str, tokens: Array) -> None:
    if tokens.dtype.kind not in "iu":
        raise DataError(f"{name} holds {tokens.dtype}, but tokens are integers.")
    if tokens.ndim != 1:
        raise DataError(f"{name} has shape {tokens.shape}, but tokens are one long row.")
    if not len(tokens):
        raise DataError(f"{name} is empty.")


def _blocks(tokens: Array) -> Iterator[tuple[int, Array]]:
    for start in range(0, len(tokens), _BLOCK):
        yield start, tokens[start : start + _BLOCK]


def _largest(name: str, tokens: Array, vocab: int | None) -> int:
    """The largest token. One that is out of range is an error."""
    limit = min(vocab or MOST_TOKEN_VALUES, MOST_TOKEN_VALUES)
    largest = 0
    for start, block in _blocks(tokens):
        largest = max(largest, int(block.max()))
        if largest >= limit or block.min() < 0:
            place = start + int(np.argmax((block < 0) | (block >= limit)))
            rule = f"with vocab={vocab}, tokens" if vocab else "tokens"
            raise DataError(
                f"{name} has the token {tokens[place]} at index {place:,}, "
                f"but {rule} go from 0 to {limit - 1}."
            )
    return largest


def _digest(tokens: Array) -> str:
    digest = hashlib.sha256()
    for _, block in _blocks(tokens):
        digest.update(block.tobytes())
    return digest.hexdigest()
