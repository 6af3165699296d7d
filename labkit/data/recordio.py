"""MXNet's RecordIO: records one after another, each with a label and an encoded image."""

import io
import struct
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from labkit.data.images import EncodedImage, image_samples
from labkit.data.samples import Samples
from labkit.device import Array, Shape
from labkit.errors import DataError

_MAGIC = struct.pack("<I", 0xCED7230A)
_PART_HEAD = struct.Struct("<4sI")  # the magic number; then a flag in the top 3 bits, and the length
_LENGTH_BITS = 29
_WHOLE, _LAST_PART = 0, 3  # the flags that end a record
_ALIGNMENT = 4  # bytes
_IMAGE_HEAD = struct.Struct("<IfQQ")  # the count of labels that follow, a label if none do, and two ids
_LABEL = struct.Struct("<f")


class _LabelledImage(NamedTuple):
    label: float
    image: bytes


def read_recordio(file: Path, shape: Shape | None = None) -> Samples:
    """One pass finds every record and its label, so no .idx file is needed."""
    file = file.absolute()
    size = file.stat().st_size
    offsets = []
    labels: list[float] = []
    with file.open("rb") as stream:
        while stream.tell() < size or not labels:  # an empty file fails at its first record
            offsets.append(stream.tell())
            record = _read_record(stream, size)
            labels.append(_unpack(f"{file}, record {len(labels)}", record).label)
    return image_samples(file, partial(_image_at, file, size, np.array(offsets)), labels, [file], shape)


def _image_at(file: Path, size: int, offsets: Array, index: int) -> EncodedImage:
    with file.open("rb") as stream:
        stream.seek(offsets[index])
        record = _read_record(stream, size)
    place = f"{file}, record {index}"
    return EncodedImage(place, io.BytesIO(_unpack(place, record).image))


def _read_record(stream: BinaryIO, file_size: int) -> bytes:
    """The record that starts here. A payload that held the magic number was cut there into parts."""
    parts = []
    while True:
        place = f"{stream.name}, at byte {stream.tell()}"
        head = stream.read(_PART_HEAD.size)
        if len(head) < _PART_HEAD.size or not head.startswith(_MAGIC):
            raise DataError(
                f"{place}: no RecordIO record starts here; the file is cut short or of another kind."
            )
        _, flag_and_length = _PART_HEAD.unpack(head)
        flag, length = divmod(flag_and_length, 1 << _LENGTH_BITS)
        if length > file_size - stream.tell():
            raise DataError(f"{place}: the record claims {length} bytes, and the file ends before them.")
        parts.append(stream.read(length))
        stream.seek(-length % _ALIGNMENT, io.SEEK_CUR)
        if flag in (_WHOLE, _LAST_PART):
            return _MAGIC.join(parts)


def _unpack(place: str, record: bytes) -> _LabelledImage:
    if len(record) <= _IMAGE_HEAD.size + _LABEL.size:
        raise DataError(f"{place}: it should be an image with one label.")
    count, label, *_ = _IMAGE_HEAD.unpack_from(record)
    if count > 1:
        raise DataError(f"{place}: it should be an image with one label, and has {count}.")
    if count == 1:
        [label] = _LABEL.unpack_from(record, _IMAGE_HEAD.size)
    return _LabelledImage(label, record[_IMAGE_HEAD.size + count * _LABEL.size :])
