"""IDX, the format of MNIST and Fashion-MNIST: two zero bytes, a type, the dimensions, and the values."""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labkit.data.memory import check_room
from labkit.data.samples import Parts, Samples
from labkit.device import Array
from labkit.errors import DataError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(
    r"(?:^|[-_.])(?P<part>train|t10k|test)[-_.](?P<content>images|labels)[-_.]idx\d", re.IGNORECASE
)
_PIECE = 1 << 24  # bytes; reading by pieces means that a wrong header costs no memory


class Role(NamedTuple):
    part: str  # "train" or "test"
    content: str  # "images" or "labels"


def read_idx(file: Path) -> Array:
    try:
        with file.open("rb") as raw:
            zipped = raw.peek(2)[:2] == b"\x1f\x8b"  # by content, as browsers unzip without renaming
            stream = gzip.GzipFile(fileobj=raw) if zipped else raw
            zeros, kind, dimensions = struct.unpack(">HBB", stream.read(4))
            if zeros or kind not in _TYPES or not dimensions:
                raise ValueError("its first four bytes are not those of an IDX file")
            shape = struct.unpack(f">{dimensions}I", stream.read(4 * dimensions))
            nbytes = math.prod(shape) * np.dtype(_TYPES[kind]).itemsize
            check_room(f"{file}, with the shape {shape},", nbytes)
            return np.frombuffer(_read_exactly(stream, nbytes), _TYPES[kind]).reshape(shape)
    except DataError:
        raise
    except struct.error:
        raise DataError(f"{file} cannot be read: it ends within its header.") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None


def _read_exactly(stream: BufferedIOBase, nbytes: int) -> bytearray:
    values = bytearray()
    while piece := stream.read(_PIECE):
        values += piece
        if len(values) > nbytes:
            raise ValueError(f"its header promises {nbytes} bytes of values, and it has more")
    if len(values) < nbytes:
        raise ValueError(f"its header promises {nbytes} bytes of values, and it has only {len(values)}")
    return values


def _role(file: Path) -> Role | None:
    match = _NAME.search(file.name)
    if not match:
        return None
    return Role("train" if match["part"].lower() == "train" else "test", match["content"].lower())


def idx_files(folder: Path) -> dict[Role, Path]:
    """A folder's IDX files. Of a file and its gzipped copy, the plain one counts."""
    found: dict[Role, Path] = {}
    for file in sorted(folder.iterdir()):
        role = _role(file)
        if role is None or file.name.startswith(".") or not file.is_file():
            continue
        first = found.setdefault(role, file)
        if first != file and file.name.lower() != f"{first.name.lower()}.gz":
            raise DataError(f"{folder} has two files of {' '.join(role)}: {first.name} and {file.name}.")
    return found


def _paired(images: Path, labels: Path) -> Samples:
    x = read_idx(images)
    if x.ndim == 3:
        x = x[:, None]  # (samples, 1 channel, height, width)
    return Samples.checked(f"{images} with {labels.name}", x, read_idx(labels))


def read_idx_file(file: Path) -> Samples | None:
    """One file of a pair, with its partner beside it. None if it is not named as such files are."""
    role = _role(file)
    if role is None:
        return None
    files = idx_files(file.parent)
    images = files.get(Role(role.part, "images"))
    labels = files.get(Role(role.part, "labels"))
    if not (images and labels):
        raise DataError(f"{file} needs both its images and its labels in the same folder.")
    return _paired(images, labels)


def read_idx_folder(folder: Path) -> Parts:
    """The training part, and the test part if there is one. A lone test part counts as the whole."""
    files = idx_files(folder)
    parts = []
    for part in ("train", "test"):
        images = files.get(Role(part, "images"))
        labels = files.get(Role(part, "labels"))
        if images and labels:
            parts.append(_paired(images, labels))
        elif images:
            raise DataError(f"{images} has no file of labels beside it.")
        elif labels:
            raise DataError(f"{labels} has no file of images beside it.")
    return Parts(*parts)
