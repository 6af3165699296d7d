"""Arrays in binary files: NumPy's .npz, and CIFAR's batches. Nothing is unpickled."""

import math
import re
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePath

import numpy as np

from labkit.data.memory import check_room
from labkit.data.samples import Parts, Samples
from labkit.device import Array
from labkit.errors import DataError

_FEATURE_NAMES = ("x", "images", "features", "data")
_LABEL_NAMES = ("y", "labels", "label", "target", "targets")
_CIFAR_NAME = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
_CIFAR_SHAPE = (3, 32, 32)


def read_npz(file: Path) -> Parts:
    """It holds x and y, or x_train, y_train, x_test and y_test, or two arrays with no names."""
    try:
        with zipfile.ZipFile(file) as archive:
            train = _npz_samples(archive, *_names_for_part("train"))
            if train is None:
                train = _npz_samples(archive, [*_FEATURE_NAMES, "arr_0"], [*_LABEL_NAMES, "arr_1"])
            if train is None:
                raise ValueError(f"it needs arrays named x and y, and has {sorted(_members(archive))}")
            return Parts(train, _npz_samples(archive, *_names_for_part("test", "val", "valid")))
    except DataError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None


def _names_for_part(*words: str) -> tuple[list[str], list[str]]:
    """What a part's features and its labels may be called: x_train, train_x, images_train and so on."""

    def combined(stems: tuple[str, ...]) -> list[str]:
        return [name for stem in stems for word in words for name in (f"{stem}_{word}", f"{word}_{stem}")]

    return combined(_FEATURE_NAMES), combined(_LABEL_NAMES)


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    """The files in an .npz, by their arrays' names in lower case."""
    return {name.lower().removesuffix(".npy"): name for name in archive.namelist()}


def _npz_samples(archive: zipfile.ZipFile, x_names: list[str], y_names: list[str]) -> Samples | None:
    members = _members(archive)
    x_member = next((members[name] for name in x_names if name in members), None)
    y_member = next((members[name] for name in y_names if name in members), None)
    if not (x_member and y_member):
        return None
    return Samples.checked(str(archive.filename), _array(archive, x_member), _array(archive, y_member))


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    """Unlike `numpy.load`, this looks at the header's size before it allocates."""
    npy = np.lib.format
    with archive.open(name) as member:
        version = npy.read_magic(member)
        read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
        check_room(f"{archive.filename}: {name}", math.prod(shape) * dtype.itemsize)
        if dtype.hasobject:
            raise ValueError(f"{name} holds pickled Python objects; save it as numbers or text")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


def cifar_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _CIFAR_NAME.fullmatch(file.name))


def read_cifar(path: Path) -> Parts:
    """From a folder of batches, one batch, or the archive as it is downloaded."""
    if path.is_dir() or path.suffix.lower() == ".bin":
        files = cifar_files(path) if path.is_dir() else [path]
        check_room(path, sum(file.stat().st_size for file in files))
        contents = {file: file.read_bytes() for file in files}
    else:
        contents = _from_archive(path)
    test_files = [file for file in sorted(contents) if file.name.lower().startswith("test")]
    train_files = [file for file in sorted(contents) if file not in test_files]
    parts = []
    for files in (train_files, test_files):
        if files:
            images, labels = zip(*(_batch(file, contents[file]) for file in files), strict=True)
            parts.append(Samples.checked(str(path), np.concatenate(images), np.concatenate(labels)))
    return Parts(*parts)


def _from_archive(path: Path) -> dict[Path, bytes]:
    contents: dict[Path, bytes] = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePath(member.name).name
                file = archive.extractfile(member) if _CIFAR_NAME.fullmatch(name) else None
                if file:
                    check_room(path, member.size + sum(map(len, contents.values())))
                    contents[path / name] = file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from None
    if not contents:
        raise DataError(f"{path} has no CIFAR .bin batches. The Python version is pickled, and is not read.")
    return contents


def _batch(file: Path, content: bytes) -> tuple[Array, Array]:
    """Images and labels. Each record is a label and an image. CIFAR-100's start with a coarse label too."""
    for label_bytes in (1, 2):
        record_bytes = label_bytes + math.prod(_CIFAR_SHAPE)
        if content and len(content) % record_bytes == 0:
            records = np.frombuffer(content, "uint8").reshape(-1, record_bytes)
            return records[:, label_bytes:].reshape(-1, *_CIFAR_SHAPE), records[:, label_bytes - 1]
    raise DataError(f"{file} has {len(content)} bytes, which is no whole number of CIFAR records.")
