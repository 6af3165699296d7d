"""Arrays in binary files: NumPy's .npz, and CIFAR's batches. Nothing is unpickled."""

import math
import re
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePath

import numpy as np
import psutil

from labkit.data.dataset import Samples
from labkit.device import Array
from labkit.errors import DataError

_FEATURES, _LABELS = ("x", "images", "features", "data"), ("y", "labels", "label", "target", "targets")
_CIFAR = re.compile(r"(data_batch_\d+|test_batch|train|test)\.bin", re.IGNORECASE)
_PIXELS = 3 * 32 * 32


def _check_room(file: object, nbytes: int) -> None:
    if nbytes > psutil.virtual_memory().total // 2:
        raise DataError(
            f"{file} claims {nbytes / 1e9:.0f} GB of values, more than half this machine's memory."
        )


def read_npz(file: Path) -> tuple[Samples, Samples | None]:
    """It holds x and y, or x_train, y_train, x_test and y_test, or two arrays with no names."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

            def part(*words: str) -> Samples | None:
                found = []
                for stems, unnamed in (_FEATURES, "arr_0"), (_LABELS, "arr_1"):
                    names = [name for s in stems for w in words for name in (f"{s}_{w}", f"{w}_{s}")]
                    found += [members[name] for name in names or [*stems, unnamed] if name in members][:1]
                return (
                    Samples.checked(str(file), *(_array(archive, name) for name in found))
                    if found[1:]
                    else None
                )

            if (train := part("train") or part()) is None:
                raise ValueError(f"it needs arrays named x and y, and has {sorted(members)}")
            return train, part("test", "val", "valid")
    except DataError:
        raise
    except (OSError, EOFError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    npy = np.lib.format
    with archive.open(name) as member:
        shape, _, dtype = (
            npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        )(member)
        _check_room(f"{archive.filename}: {name}", math.prod(shape) * dtype.itemsize)
        if dtype.hasobject:
            raise ValueError(f"{name} holds pickled Python objects; save it as numbers or text")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


def cifar_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _CIFAR.fullmatch(file.name))


def read_cifar(path: Path) -> tuple[Samples, Samples | None]:
    """From a folder of batches, one batch, or the archive as it is downloaded."""
    if path.is_dir() or path.suffix.lower() == ".bin":
        files = cifar_files(path) if path.is_dir() else [path]
        _check_room(path, sum(file.stat().st_size for file in files))
        batches = {file: file.read_bytes() for file in files}
    else:
        batches = _from_archive(path)
    parts = []
    for testing in (False, True):
        chosen = [
            _batch(f, batches[f]) for f in sorted(batches) if f.name.lower().startswith("test") == testing
        ]
        if chosen:
            parts.append(Samples.checked(str(path), *map(np.concatenate, zip(*chosen, strict=True))))
    return parts[0], parts[1] if parts[1:] else None


def _from_archive(path: Path) -> dict[Path, bytes]:
    batches: dict[Path, bytes] = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if _CIFAR.fullmatch(name := PurePath(member.name).name) and (
                    file := archive.extractfile(member)
                ):
                    _check_room(path, member.size + sum(map(len, batches.values())))
                    batches[path / name] = file.read()
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from None
    if not batches:
        raise DataError(f"{path} has no CIFAR .bin batches. The Python version is pickled, and is not read.")
    return batches


def _batch(file: Path, content: bytes) -> tuple[Array, Array]:
    """Each record is a label and an image. CIFAR-100's start with a coarse label too."""
    head = next((n for n in (1, 2) if content and len(content) % (n + _PIXELS) == 0), None)
    if head is None:
        raise DataError(f"{file} has {len(content)} bytes, which is no whole number of CIFAR records.")
    records = np.frombuffer(content, "uint8").reshape(-1, head + _PIXELS)
    return records[:, head:].reshape(-1, 3, 32, 32), records[:, head - 1]
