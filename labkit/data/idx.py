"""IDX, the format of MNIST and Fashion-MNIST: two zero bytes, a type, the dimensions, and the values."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
import psutil

from labkit.data.dataset import Samples
from labkit.device import Array
from labkit.errors import DataError

_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(?:^|[-_.])(train|t10k|test)[-_.](images|labels)[-_.]idx\d", re.IGNORECASE)
_PIECE = 1 << 24  # bytes; reading by pieces means that a header's lie costs no memory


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
            if nbytes > psutil.virtual_memory().total // 2:
                raise ValueError(f"its header claims the shape {shape}, more than half this machine's memory")
            values = bytearray()
            while len(values) <= nbytes and (piece := stream.read(_PIECE)):
                values += piece
            if len(values) != nbytes:
                found = f"only {len(values)}" if len(values) < nbytes else "more"
                raise ValueError(f"its header promises {nbytes} bytes of values, and it has {found}")
            return np.frombuffer(values, _TYPES[kind]).reshape(shape)
    except struct.error:
        raise DataError(f"{file} cannot be read: it ends within its header.") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None


def idx_files(folder: Path) -> dict[tuple[str, str], Path]:
    """A folder's IDX files, by ("train" or "test", "images" or "labels")."""
    found: dict[tuple[str, str], Path] = {}
    for file in sorted(folder.iterdir()):
        if file.is_file() and not file.name.startswith(".") and (match := _NAME.search(file.name)):
            role = ("train" if match[1].lower() == "train" else "test", match[2].lower())
            first = found.setdefault(role, file)
            if first != file and file.name.lower() != f"{first.name.lower()}.gz":
                raise DataError(f"{folder} has two files of {' '.join(role)}: {first.name} and {file.name}.")
    return found


def _paired(images: Path, labels: Path) -> Samples:
    x = read_idx(images)
    return Samples.checked(f"{images} with {labels.name}", x[:, None] if x.ndim == 3 else x, read_idx(labels))


def read_idx_file(file: Path) -> Samples | None:
    """One file of a pair, with its partner beside it. None if it is not named as such files are."""
    if not (match := _NAME.search(file.name)):
        return None
    files, part = idx_files(file.parent), "train" if match[1].lower() == "train" else "test"
    if not {(part, "images"), (part, "labels")} <= files.keys():
        raise DataError(f"{file} needs both its images and its labels in the same folder.")
    return _paired(files[part, "images"], files[part, "labels"])


def read_idx_folder(folder: Path) -> tuple[Samples, Samples | None]:
    """The training part, and the test part if there is one. A lone test part counts as the whole."""
    files, parts = idx_files(folder), []
    for part in ("train", "test"):
        images, labels = files.get((part, "images")), files.get((part, "labels"))
        if images and labels:
            parts.append(_paired(images, labels))
        elif lone := images or labels:
            raise DataError(f"{lone} has no file of {'labels' if images else 'images'} beside it.")
    return parts[0], parts[1] if len(parts) > 1 else None
