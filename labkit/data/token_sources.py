"""Finding the tokens in what a user names: text, token files, a folder of either, or an array."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from labkit.data.lazy import HELD
from labkit.data.notes import listed, note
from labkit.data.sources import DATASETS
from labkit.data.token_arrays import HeldTokens, TokenArray, TokenFile
from labkit.errors import ConfigError, DataError
from labkit.text import decode

_TOKEN_SUFFIXES = (".bin", ".npy")
_TRAIN_WORDS = {"train", "training"}
_VALIDATION_WORDS = {"val", "valid", "validation"}
_CIFAR_BATCH = re.compile(r"(data_batch_\d|test_batch)\.bin")
_WANTED = "a text file, a .bin or .npy file of tokens, a folder of either, or a 1-D array of integers"


class Corpus(NamedTuple):
    name: str  # for messages
    train: Sequence[TokenArray]
    validation: Sequence[TokenArray] = ()  # its own part for that, if it has one
    is_text: bool = False
    notes: Sequence[str] = ()


def read_corpus(setting: str, source: Any, vocab: int | None) -> Corpus:
    if isinstance(source, np.ndarray):
        return Corpus(setting, [HeldTokens(setting, source, vocab)])
    if not isinstance(source, str | os.PathLike) or source == "":
        given = "a pair (X, y)" if _is_pair(source) else f"this {type(source).__name__}"
        raise ConfigError(f"For a language model, {setting} should be {_WANTED}, and not {given}.")
    if source in DATASETS:
        raise ConfigError(f"{setting}={source!r} is a set of images. A language model needs {_WANTED}.")
    path = Path(source).expanduser()
    if not os.path.exists(path):  # unlike Path.exists, it takes a whole text given in place of its name
        raise DataError(f"{str(path)!r:.200} does not exist. A language model needs {_WANTED}.")
    try:
        return _from_folder(path, vocab) if path.is_dir() else _from_file(path, vocab)
    except OSError as error:
        raise DataError(f"{error.filename or path} cannot be read: {error.strerror}.") from None


def _is_pair(source: Any) -> bool:
    return isinstance(source, tuple | list) and len(source) == 2


def _from_file(file: Path, vocab: int | None) -> Corpus:
    if _is_token_file(file):
        return Corpus(str(file), _opened([file], vocab))
    text = _read_text(file)
    if text is None:
        raise DataError(f"{file} is not text, for it has zero bytes in it. A language model needs {_WANTED}.")
    return _text_corpus(file, text, notes=[])


def _from_folder(folder: Path, vocab: int | None) -> Corpus:
    entries = [entry for entry in _entries(folder) if not _is_hidden(entry)]
    files = [entry for entry in entries if _is_token_file(entry)]
    if any(_words(file) & (_TRAIN_WORDS | _VALIDATION_WORDS) for file in files):
        return _from_named_shards(folder, files, vocab)
    if files and files == entries:
        return Corpus(str(folder), _opened(files, vocab))
    return _from_texts(folder)


def _from_named_shards(folder: Path, files: list[Path], vocab: int | None) -> Corpus:
    train = [file for file in files if _words(file) & _TRAIN_WORDS]
    validation = [file for file in files if _words(file) & _VALIDATION_WORDS]
    if both := [file.name for file in train if file in validation]:
        raise DataError(f"{folder}: both train and val are in the name of {listed(both)}. Keep one of them.")
    others = [file.name for file in files if file not in train and file not in validation]
    notes = note("Passed over, with neither train nor val in the name", others)
    return Corpus(str(folder), _opened(train, vocab), _opened(validation, vocab), notes=notes)


def _opened(files: list[Path], vocab: int | None) -> list[TokenFile]:
    for file in files:
        if _CIFAR_BATCH.fullmatch(file.name):
            raise DataError(f"{file} is named like CIFAR's images. A language model needs {_WANTED}.")
    return [TokenFile(file, vocab) for file in files]


def _from_texts(folder: Path) -> Corpus:
    texts, hidden, not_text = [], [], []
    size = 0
    for entry in _walk(folder):
        name = entry.relative_to(folder).as_posix()
        if _is_hidden(entry):
            hidden.append(name)
        elif _is_token_file(entry) or not entry.is_file() or (text := _read_text(entry)) is None:
            not_text.append(name)
        elif text:
            texts.append(text if text.endswith("\n") else text + "\n")  # or two files' words would merge
            size += len(text)
            _check_size(folder, size)
    if not texts:
        found = f" It has {listed(not_text)}." if not_text else ""
        raise DataError(f"{folder} has no text in it.{found} A language model needs {_WANTED}.")
    notes = note("Passed over, as hidden", hidden) + note("Passed over, as not text", not_text)
    return _text_corpus(folder, "".join(texts), notes)


def _read_text(file: Path) -> str | None:
    """None if the file is binary."""
    _check_size(file, file.stat().st_size)
    text = decode(file.read_bytes())
    if "\0" in text:
        return None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _text_corpus(path: Path, text: str, notes: list[str]) -> Corpus:
    tokens = HeldTokens(str(path), np.frombuffer(text.encode("utf-8"), "uint8"), vocab=None)
    return Corpus(str(path), [tokens], is_text=True, notes=notes)


def _check_size(path: Path, size: int) -> None:
    if size > HELD:
        raise DataError(
            f"{path} has more than the {HELD >> 20:,} MiB of text that each worker can hold. "
            "Save its tokens as a .npy or .bin file, which is read as it is needed."
        )


def _walk(folder: Path) -> Iterator[Path]:
    """All that is under a folder. Hidden folders and links to folders are given, but not entered."""
    for entry in _entries(folder):
        if entry.is_dir() and not entry.is_symlink() and not _is_hidden(entry):
            yield from _walk(entry)
        else:
            yield entry


def _entries(folder: Path) -> list[Path]:
    """Sorted by name, because Windows sorts paths without regard to case."""
    return sorted(folder.iterdir(), key=lambda entry: entry.name)


def _is_hidden(entry: Path) -> bool:
    return entry.name.startswith(".")


def _is_token_file(entry: Path) -> bool:
    return entry.suffix.lower() in _TOKEN_SUFFIXES and entry.is_file()


def _words(file: Path) -> set[str]:
    return set(re.findall("[a-z]+", file.stem.lower()))
