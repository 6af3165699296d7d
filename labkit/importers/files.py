"""A file's text, however it was packed, encoded or cut off."""

import gzip
import re
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from labkit.errors import DataError
from labkit.text import stream_decoder

MAX_BYTES = 10**9  # of one file, unpacked
MAX_RANKS = 100_000
_GZIP_MAGIC = b"\x1f\x8b"
_READ_BYTES = 1 << 16
_SAMPLE_BYTES = 256  # enough to tell text from a binary file


class NothingToRead(DataError):
    """A file holds nothing for us. In a folder that has better files, it is skipped."""

    def __init__(self, path: Path, reason: str):
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}."


class TextFile(NamedTuple):
    path: Path
    utf8: bytearray  # its text. A `str` could only be built as a second copy, and ijson reads UTF-8
    cut_off: bool  # as far as gzip can tell


def read_text(path: Path) -> TextFile:
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(_GZIP_MAGIC)
            return _read(path, gzip.GzipFile(fileobj=file) if is_packed else file)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def _read(path: Path, stream: BufferedIOBase) -> TextFile:
    utf8 = bytearray()
    size = 0
    cut_off = False
    try:
        piece = stream.read1(_READ_BYTES)
        if not _is_text(piece[:_SAMPLE_BYTES]):
            raise NothingToRead(path, "is not text")  # so a checkpoint beside the traces costs nothing
        decoder = stream_decoder(piece)
        while piece:
            size += len(piece)
            if size > MAX_BYTES:
                raise DataError(
                    f"{path} holds more than {MAX_BYTES / 1e6:,g} MB unpacked, the most that labkit reads "
                    "from one file. Profile fewer steps, or split the log."
                )
            utf8 += decoder.decode(piece).encode()
            piece = stream.read1(_READ_BYTES)
    except EOFError:
        cut_off = True
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged gzip, after {size:,} unpacked bytes: {error}.") from None
    strip_end(utf8, b"\0")  # a crash can leave a file padded with zeros
    return TextFile(path, utf8, cut_off)


def _is_text(start: bytes) -> bool:
    return "\0" not in stream_decoder(start).decode(start).rstrip("\0")


def strip_end(text: bytearray, unwanted: bytes) -> None:
    """Like `rstrip`, but in place, because a trace is too large to copy."""
    while text and text[-1] in unwanted:
        text[-_READ_BYTES:] = text[-_READ_BYTES:].rstrip(unwanted)


def rank_in_name(path: Path) -> int | None:
    """The rank that a file's name gives.

    >>> rank_in_name(Path("rank12_profile.json")), rank_in_name(Path("vgg16.log"))
    (12, None)
    """
    found = re.search(r"(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,5})(?!\d)", path.name, re.IGNORECASE)
    return int(found[1]) if found else None
