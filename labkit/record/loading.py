"""Reads a saved run. Any fault in a file becomes a `DataError` that names the file and the cause."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from labkit.errors import DataError
from labkit.record import version1
from labkit.record.busy_files import patiently
from labkit.record.checkpoint import Checkpoint
from labkit.record.events import Columns, EventBatch
from labkit.record.index import (
    FORMAT,
    INDEX_FILE,
    OUTPUT_FILE,
    VERSION,
    WEIGHTS_FILE,
    Header,
    Index,
    decode_index,
    pending_weights_file,
)
from labkit.record.record import Record, Unknown
from labkit.record.schema import merge_tables
from labkit.record.tables import TABLES
from labkit.record.tensor_files import FileEntry, Tensors, decode_tensors

T = TypeVar("T")

_MOST_RETRIES = 20  # of a read during which a live run replaced its files


def load_run(folder: Path) -> Record:
    """The record in a folder. Its checkpoint, which is large and seldom wanted, is read only on demand."""
    return _with_latest_index(folder, partial(_read_record, folder))


def read_index(folder: Path) -> Index:
    file = folder / INDEX_FILE
    if not file.is_file():
        lack = f"it has no {INDEX_FILE}" if folder.exists() else "there is no such file or folder"
        raise DataError(f"{folder} is not a saved run: {lack}.")
    with _reading(file):
        content = patiently(file.read_bytes)
        entries = json.loads(content)
        header = Header.model_validate(entries)
        if header.format != FORMAT:
            raise ValueError(f"its format is {header.format!r}")
        if header.version > VERSION:
            raise ValueError(f"it has format version {header.version}, which needs a newer labkit")
        return version1.migrate_index(entries) if header.version == 1 else decode_index(content)


def holds_run(folder: Path, run_id: str) -> bool:
    """Whether this folder has an index, and that is this run's."""
    try:
        return run_id.encode() in patiently((folder / INDEX_FILE).read_bytes)
    except (FileNotFoundError, NotADirectoryError):
        return False


def read_checkpoint(folder: Path, run_id: str) -> Checkpoint | None:
    """The latest one, which a live run may have saved since it was loaded."""

    def read(index: Index) -> Checkpoint | None:
        if index.run_id != run_id:
            raise DataError(f"{folder / INDEX_FILE} cannot be read: it is now that of another run.")
        if index.checkpoint is None:
            return None
        tensors = _read_tensors(folder, index, index.checkpoint.file)
        return Checkpoint(index.checkpoint.step, index.checkpoint.facts, tensors)

    return _with_latest_index(folder, read)


def read_spans(folder: Path, index: Index) -> Iterator[Columns]:
    """The spans of each part that has any."""
    for batch in _read_parts(folder, index):
        if "spans" in batch.tables:
            yield batch.tables["spans"]


def read_unknown_file(file: Path, run_id: str, entry: FileEntry) -> bytes:
    """The content of a file that a later labkit added, checked so that no damage is copied."""
    with _reading(file):
        content = patiently(file.read_bytes)
        decode_tensors(content, run_id, entry)
    return content


def _with_latest_index(folder: Path, read: Callable[[Index], T]) -> T:
    """A live run may replace its weights or its checkpoint just after we read its index. Then start again."""
    index = read_index(folder)
    for _ in range(_MOST_RETRIES):
        try:
            return read(index)
        except DataError:
            latest = read_index(folder)
            if latest == index:
                raise
            index = latest
    return read(index)


def _read_record(folder: Path, index: Index) -> Record:
    saved_tables = {name: entry.as_table() for name, entry in index.tables.items()}
    with _reading(folder / INDEX_FILE):
        record = Record(index.run_info(), merge_tables(TABLES, saved_tables))
    if index.weights:
        record.weights = _read_weights(folder, index)  # first, since a live run may soon replace them
    for batch in _read_parts(folder, index):
        record.add(batch)
    with _reading(folder / OUTPUT_FILE), suppress(FileNotFoundError):
        output = (folder / OUTPUT_FILE).read_text("utf-8", errors="replace")
        record.output = output.split("\n")[:-1]
    record.read_checkpoint = partial(read_checkpoint, folder, index.run_id)
    record.has_checkpoint = index.checkpoint is not None
    unknown_files = sorted(index.files.keys() - index.known_files())
    record.unknown = Unknown(
        info=index.unknown_info(),
        entries=index.model_extra or {},
        files={folder / name: index.files[name] for name in unknown_files},
    )
    return record


def _read_weights(folder: Path, index: Index) -> Tensors:
    tensors = _read_pending_weights(folder, index) or _read_tensors(folder, index, WEIGHTS_FILE)
    with _reading(folder / WEIGHTS_FILE):
        return {name: tensors[name] for name in index.weights}


def _read_pending_weights(folder: Path, index: Index) -> Tensors | None:
    """The weights, if the run has listed them in its index but not yet given their file its name."""
    if entry := index.files.get(WEIGHTS_FILE):
        file = folder / pending_weights_file(entry)
        with _reading(file), suppress(FileNotFoundError):
            return decode_tensors(patiently(file.read_bytes), index.run_id, entry)
    return None


def _read_parts(folder: Path, index: Index) -> Iterator[EventBatch]:
    for part in index.parts:
        batch = EventBatch(words=index.words)
        for name, array in _read_tensors(folder, index, part).items():
            table, _, column = name.partition(".")
            batch.tables.setdefault(table, {})[column] = array
        if index.version == 1:
            with _reading(folder / part):
                version1.check_part(batch)
        yield batch


def _read_tensors(folder: Path, index: Index, name: str) -> Tensors:
    file = folder / name
    with _reading(file):
        return decode_tensors(patiently(file.read_bytes), index.run_id, index.files.get(name))


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise DataError(f"{file} cannot be read: {_cause(error)}.") from None


def _cause(error: Exception) -> str:
    match error:
        case FileNotFoundError():
            return "it is missing"
        case KeyError():
            return f"it lacks {error}"
        case json.JSONDecodeError() | UnicodeDecodeError():
            return f"it is damaged or cut short ({error})"
        case ValidationError():
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "content"
            return f"its {place} is not valid ({problem['msg'].removeprefix('Value error, ')})"
        case _:
            return str(error)
