"""Well-known sets by name: a copy on this machine if there is one, and else a checked download."""

import os
from dataclasses import dataclass
from pathlib import Path

from labkit.errors import DataError
from labkit.progress_bars import progress_bar

_TIMEOUT = 30  # seconds of silence from the server
_PIECE_BYTES = 1 << 16


@dataclass(frozen=True)
class Published:
    url: str
    files: dict[str, str]  # with the MD5 sums that their publishers give
    elsewhere: str  # where torchvision or the archive itself puts it, under a folder of data


PUBLISHED = {
    "mnist": Published(
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
        "MNIST/raw",
    ),
    "fashion-mnist": Published(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
        "FashionMNIST/raw",
    ),
    "cifar10": Published(
        "https://www.cs.toronto.edu/~kriz/",
        {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"},
        "cifar-10-batches-bin",
    ),
}


def locate(name: str) -> Path:
    """The folder or archive that holds a published set."""
    published = PUBLISHED[name]
    home = Path(os.environ.get("LABKIT_DATA") or "~/.cache/labkit").expanduser()
    for root in (home, Path("data"), Path("/usr/share/datasets")):
        for folder in (root / name, root / published.elsewhere):
            if (folder / "test_batch.bin").is_file():  # CIFAR's archive, unpacked
                return folder
            if all(_is_there(folder / file) for file in published.files):
                return _path_to_read(folder, published)
    cache = home / name
    for file, md5 in published.files.items():
        if (cache / file).is_file():
            continue
        try:
            _download(published.url + file, cache / file, md5)
        except (OSError, ValueError) as error:
            # Pooch refuses a wrong checksum with a ValueError. The errors of requests are all OSErrors.
            cause = error if isinstance(error, OSError) else "its checksum is wrong"
            raise DataError(
                f"{name} is not on this machine, and {published.url}{file} could not be fetched ({cause}). "
                f"Put {', '.join(published.files)} in {cache}."
            ) from None
    return _path_to_read(cache, published)


def _is_there(zipped: Path) -> bool:
    return zipped.is_file() or zipped.with_suffix("").is_file()


def _path_to_read(folder: Path, published: Published) -> Path:
    """A set in one archive is read from it, and a set in several files from their folder."""
    first, *others = published.files
    return folder if others else folder / first


def _download(url: str, file: Path, md5: str) -> None:
    import pooch  # slow to import, and most runs download nothing

    as_stored = {"Accept-Encoding": "identity"}  # the checksum is that of the packed file
    with progress_bar(desc=file.name, total=1, unit="B", unit_scale=True) as bar:  # Pooch sets the real total
        downloader = pooch.HTTPDownloader(
            progressbar=bar, chunk_size=_PIECE_BYTES, timeout=_TIMEOUT, headers=as_stored
        )
        pooch.retrieve(url, f"md5:{md5}", fname=file.name, path=file.parent, downloader=downloader)
    file.chmod(file.parent.stat().st_mode & 0o666)  # Pooch leaves it private, and a class may share a cache
