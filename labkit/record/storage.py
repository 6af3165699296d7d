"""Saved runs. docs/formats.md describes the folder; nothing in it is pickled.

Rows go into numbered parts that never change. `run.json`, replaced last, lists the parts that count,
so a crash at any moment leaves a run that opens.
"""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load, save

from labkit.errors import ConfigError, DataError
from labkit.record.busy_files import patiently
from labkit.record.checkpoint import Checkpoint
from labkit.record.events import TABLES, Columns, EventBatch
from labkit.record.record import Record, RunInfo

FORMAT, VERSION = "labkit-run", 1
_INDEX, _WEIGHTS = "run.json", "weights.safetensors"
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)  # no folder's name on Windows


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        patiently(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


def _root() -> Path:
    return Path(os.environ.get("LABKIT_RUNS") or "runs").expanduser().absolute()


def indexes_under(folder: Path) -> Iterator[Path]:
    """The `run.json` of each run that is saved in this folder."""
    return folder.glob(f"*/{_INDEX}")


def saved_runs(most: int) -> dict[Path, RunInfo]:
    """The latest runs under ./runs or $LABKIT_RUNS, newest first, leaving out any that cannot be read."""
    found = {}
    with suppress(OSError):  # a folder was removed meanwhile
        for index in sorted(indexes_under(_root()), key=os.path.getmtime, reverse=True)[:most]:
            with suppress(DataError), _reading(index):
                found[index.parent] = RunInfo(**_read_index(index.parent)["facts"])
    return found


def new_run_folder(name: str) -> Path:
    """Make a folder for a run under ./runs or $LABKIT_RUNS. A name that is taken gets a number."""
    root, stem = _root(), re.sub(r"[^\w.+-]+", "-", name).strip(".-") or "run"
    if _DEVICE.match(stem):
        stem = f"run-{stem}"
    try:
        root.mkdir(parents=True, exist_ok=True)
        candidates = (root / (stem if number == 1 else f"{stem}-{number}") for number in count(1))
        return next(filter(_claim, candidates))
    except OSError as error:
        raise ConfigError(
            f"Runs cannot be saved in {root} ({error.strerror}). Set LABKIT_RUNS to a folder you can write."
        ) from None


def _claim(folder: Path) -> bool:
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


class Journal:
    """Keeps a folder up to date with a record that is still growing. It is the record's `home`, or a copy."""

    def __init__(self, record: Record, folder: Path, home: bool = True):
        self.folder = folder
        self._record = record
        self._home = home
        self._parts: list[str] = []
        self._saved = dict.fromkeys(TABLES, 0)  # rows
        self._checkpoint: dict[str, Any] | None = None  # its entry in the index
        self._checkpoints = count()

    def flush(self, **final: Any) -> None:
        """Save what is new. `final` overrides facts, so a run is on disk before it is seen to end."""
        record = self._record
        info = asdict(record.info) | final
        self._write_rows()
        if weights := record.weights:
            write_atomically(self.folder / _WEIGHTS, save(weights))
        entry = self._checkpoint
        if checkpoint := record.unsaved if self._home else record.checkpoint():
            file = f"checkpoint-{next(self._checkpoints):05}.safetensors"
            write_atomically(self.folder / file, save(checkpoint.tensors))
            entry = {"file": file, "step": checkpoint.step, "facts": checkpoint.info}
        contents = {"parts": self._parts, "words": record.words(), "weights": list(weights)}
        index = {"format": FORMAT, "version": VERSION, "facts": info, **contents, "checkpoint": entry}
        write_atomically(self.folder / _INDEX, json.dumps(index, indent=1).encode())
        self._checkpoint = entry
        for old in self.folder.glob("checkpoint-*.safetensors"):
            if entry and old.name != entry["file"]:
                with suppress(PermissionError):  # on Windows, while it is read; the next flush tries again
                    old.unlink()
        if self._home:
            record.read_checkpoint, record.unsaved = partial(_read_checkpoint, self.folder), None
            record.shed_spans(self._saved["spans"], partial(_read_spans, self.folder, list(self._parts)))

    def _write_rows(self) -> None:
        fresh, saved = {}, {}
        for table, done in self._saved.items():
            for name, column in self._record.rows_from(table, done).items():
                saved[table] = done + len(column)
                if len(column):
                    fresh[f"{table}.{name}"] = column
        if fresh:
            part = f"part-{len(self._parts):05}.safetensors"
            write_atomically(self.folder / part, save(fresh))
            self._parts.append(part)
            self._saved = saved


def save_run(record: Record, folder: Path) -> None:
    """Write a whole record to a new or empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists; save the run under a new name.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".saving-") as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        Journal(record, draft, home=False).flush()
        if folder.exists():
            shutil.copytree(draft, folder, dirs_exist_ok=True)
        else:
            patiently(lambda: draft.rename(folder))


def is_run_folder(folder: Path) -> bool:
    """Whether it is one, or what is left of one."""
    return (folder / _INDEX).exists() or any(folder.glob("part-*.safetensors"))


def load_run(folder: Path) -> Record:
    index = _read_index(folder)
    with _reading(folder / _INDEX):
        record = Record(RunInfo(**index["facts"]))
        parts, words, weights = list(index["parts"]), list(index["words"]), list(index["weights"])
        files = [folder / Path(part).name for part in parts]
    for file in files:
        with _reading(file):
            record.add(_read_part(file, words))
    if weights:
        with _reading(folder / _WEIGHTS):
            tensors = load(patiently((folder / _WEIGHTS).read_bytes))
            record.weights = {name: tensors[name] for name in weights}
    record.read_checkpoint = partial(_read_checkpoint, folder)
    return record


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise DataError(f"{file} cannot be read: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, IndexError, SafetensorError) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None


def _read_index(folder: Path) -> dict[str, Any]:
    if not (folder / _INDEX).is_file():
        lack = f"it has no {_INDEX}" if folder.exists() else "there is no such file or folder"
        raise DataError(f"{folder} is not a saved run: {lack}.")
    with _reading(folder / _INDEX):
        index = json.loads(patiently((folder / _INDEX).read_bytes))
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["version"] > VERSION:
            raise ValueError(f"it has format version {index['version']}, which needs a newer labkit")
    return index


def _read_checkpoint(folder: Path) -> Checkpoint | None:
    if not (entry := _read_index(folder).get("checkpoint")):
        return None
    with _reading(file := folder / Path(entry["file"]).name):
        return Checkpoint(entry["step"], entry["facts"], load(file.read_bytes()))


def _read_spans(folder: Path, parts: list[str]) -> Iterator[Columns]:
    for part in parts:
        with _reading(folder / part):
            tables = _read_part(folder / part, []).tables
        if "spans" in tables:
            yield tables["spans"]


def _read_part(file: Path, words: list[str]) -> EventBatch:
    tensors = load(file.read_bytes())
    present = {name.partition(".")[0] for name in tensors}
    tables = {table: {name: tensors[f"{table}.{name}"] for name in TABLES[table]} for table in present}
    return EventBatch(tables, words)
