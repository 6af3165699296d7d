"""A file's text, however it was packed, encoded or cut off."""

import gzip
import json
import re
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

from labkit.errors import DataError

MAX_BYTES = 10**9  # of one file, unpacked
MAX_RANKS = 100_000
_CHUNK = 1 << 16


class NothingToRead(DataError):
    """A file holds nothing for us. In a folder that has better files, it is skipped."""

    def __init__(self, path: Path, reason: str):
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path} {self.reason}."


class Text(NamedTuple):
    path: Path
    text: str
    cut_off: bool  # as far as gzip can tell


def read_text(path: Path) -> Text:
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            return _read(path, gzip.GzipFile(fileobj=file) if packed else file)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror or error}.") from None


def _read(path: Path, stream: BufferedIOBase) -> Text:
    data, cut_off = bytearray(), False
    try:
        while chunk := stream.read1(_CHUNK):
            if not data and "\0" in _decode(chunk[:256]).rstrip("\0"):
                raise NothingToRead(path, "is not text")  # so a checkpoint beside the traces costs nothing
            data += chunk
            if len(data) > MAX_BYTES:
                raise DataError(
                    f"{path} holds more than {MAX_BYTES / 1e6:,g} MB unpacked, the most that labkit reads "
                    "from one file. Profile fewer steps, or split the log."
                )
    except EOFError:
        cut_off = True
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged gzip, after {len(data):,} unpacked bytes: {error}.") from None
    return Text(path, _decode(data).rstrip("\0"), cut_off)  # a crash can leave a file padded with zeros


def _decode(data: bytes | bytearray) -> str:
    """Both formats start in ASCII, so JSON's rule tells UTF-8, -16 and -32 apart, with or without a BOM."""
    return data.decode(json.detect_encoding(data), errors="replace")


def rank_in_name(path: Path) -> int | None:
    """The rank that a file's name gives.

    >>> rank_in_name(Path("rank12_profile.json")), rank_in_name(Path("vgg16.log"))
    (12, None)
    """
    found = re.search(r"(?<![a-z])(?:rank|worker)[-_ ]?(\d{1,5})(?!\d)", path.name, re.IGNORECASE)
    return int(found[1]) if found else None
