"""Encoded images as samples of one shape, and folders that have a subfolder of them for each class."""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from labkit.data.lazy import LazyArray
from labkit.data.samples import Samples
from labkit.device import Array, Shape
from labkit.errors import DataError

_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_SURVEYED = 256  # images, to choose a size and a colour mode
_SIDE = 224  # pixels; the most, for a set with no size of its own or a very large one
_LARGEST_OWN_SIDE = 512  # pixels
_MOST_PIXELS = 50_000_000
_16_TO_8_BITS = 65535 // 255


class EncodedImage(NamedTuple):
    place: str  # in words, for an error
    file: Path | BinaryIO


ImageAt = Callable[[int], EncodedImage]


def _opened(encoded: EncodedImage) -> Image.Image:
    """The image upright and on white, in 8-bit grey or colour."""
    try:
        with Image.open(encoded.file) as image:
            if image.width * image.height > _MOST_PIXELS:
                raise ValueError(
                    f"it claims {image.width} x {image.height} pixels, and the limit is 50 million"
                )
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I"):  # 16 bits a pixel
                upright = Image.fromarray((np.asarray(upright) // _16_TO_8_BITS).astype("uint8"))
            if upright.has_transparency_data:
                white = Image.new("RGBA", upright.size, "white")
                upright = Image.alpha_composite(white, upright.convert("RGBA"))
            return upright.convert("L" if upright.mode in ("1", "L") else "RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"{encoded.place} cannot be read as an image: {error}.") from None


def _decode(image_at: ImageAt, shape: Shape, index: int) -> Array:
    channels, height, width = shape
    image = _opened(image_at(index)).convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height))
    pixels = np.asarray(image)  # (height, width) or (height, width, 3)
    return pixels[None] if channels == 1 else pixels.transpose(2, 0, 1)


def _has_colour(image: Image.Image) -> bool:
    """Grey images are often saved with three equal channels."""
    return image.mode == "RGB" and bool(np.ptp(np.asarray(image), axis=2).any())


def _common_shape(image_at: ImageAt, length: int) -> Shape:
    """The size that most images have, and one channel unless some image really has colour."""
    sizes: Counter[tuple[int, int]] = Counter()
    coloured = False
    for index in np.unique(np.linspace(0, length - 1, _SURVEYED).astype(int)).tolist():
        image = _opened(image_at(index))
        sizes[image.size] += 1
        coloured = coloured or _has_colour(image)
    (width, height), count = sizes.most_common(1)[0]
    if count < sizes.total() / 2 or min(width, height) > _LARGEST_OWN_SIDE:
        usual_side = int(np.median([min(size) for size in sizes.elements()]))
        width = height = min(_SIDE, usual_side)
    channels = 3 if coloured else 1
    return channels, height, width


def image_samples(
    path: Path, image_at: ImageAt, labels: list[Any], files: list[Path], shape: Shape | None
) -> Samples:
    """A sample for each label, in `shape` if that is an image's. `files` are those that hold the images."""
    if not shape or len(shape) != 3:
        shape = _common_shape(image_at, len(labels))
    identity = hashlib.sha256(repr([_stamp(file) for file in files]).encode()).hexdigest()
    x = LazyArray(partial(_decode, image_at, shape), len(labels), shape, "uint8", identity)
    return Samples.checked(str(path), x.held_if_small(), labels)


def _stamp(file: Path) -> tuple[str, int, int]:
    """What changes when a file does."""
    stat = file.stat()
    return str(file), stat.st_size, stat.st_mtime_ns


def visible(folder: Path) -> list[Path]:
    """A folder's entries but for hidden ones, in an order that is the same on every system.

    They are sorted by name, because Windows sorts paths without regard to case.
    """
    names = sorted(entry.name for entry in folder.iterdir())
    return [folder / name for name in names if not name.startswith((".", "__"))]


def _images_in(folder: Path) -> list[Path]:
    images = []
    for entry in visible(folder):
        if entry.is_dir():
            images += _images_in(entry)
        elif entry.suffix.lower() in _SUFFIXES:
            images.append(entry)
    return images


def _from_list(files: list[Path], index: int) -> EncodedImage:
    return EncodedImage(str(files[index]), files[index])


def read_image_folder(folder: Path, shape: Shape | None = None) -> Samples:
    classes = {entry.name: _images_in(entry) for entry in visible(folder.absolute()) if entry.is_dir()}
    files = [file for images in classes.values() for file in images]
    if not files:
        raise DataError(f"{folder} has no IDX files, no CIFAR batches, and no subfolders of images.")
    numbered = all(name.isdecimal() for name, images in classes.items() if images)
    labels = [int(name) if numbered else name for name, images in classes.items() for _ in images]
    return image_samples(folder, partial(_from_list, files), labels, files, shape)
