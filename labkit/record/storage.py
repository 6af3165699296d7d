"""Saved runs. docs/formats.md describes the folder; nothing in it is pickled.

Rows go into numbered parts that never change. `run.json`, replaced last, lists the parts that count,
so a crash at any moment leaves a run that opens.
"""

import json
import os
import re
import shutil
import tempfile
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load, save

from labkit.errors import ConfigError, DataError
from labkit.record.events import TABLES, Batch
from labkit.record.record import Facts, Record

FORMAT, VERSION = "labkit-run", 1
_INDEX, _WEIGHTS = "run.json", "weights.safetensors"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def new_run_folder(name: str) -> Path:
    """Make a folder for a run under ./runs or $LABKIT_RUNS. A name that is taken gets a number."""
    root = Path(os.environ.get("LABKIT_RUNS") or "runs").expanduser().absolute()
    stem = re.sub(r"[^\w.-]+", "-", name).strip(".-") or "run"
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
    """Keeps a folder up to date with a record that is still growing."""

    def __init__(self, record: Record, folder: Path):
        self.folder = folder
        self._record = record
        self._parts: list[str] = []
        self._saved = dict.fromkeys(TABLES, 0)  # rows

    def flush(self, **final: Any) -> None:
        """Save what is new. `final` overrides facts, so a run is on disk before it is seen to end."""
        facts = asdict(self._record.facts) | final
        fresh, saved = {}, {}
        for table, done in self._saved.items():
            for name, column in self._record.columns(table).items():
                saved[table] = len(column)
                if len(column) > done:
                    fresh[f"{table}.{name}"] = column[done:]
        if fresh:
            part = f"part-{len(self._parts):05}.safetensors"
            write_atomically(self.folder / part, save(fresh))
            self._parts.append(part)
            self._saved = saved
        if weights := self._record.weights:
            write_atomically(self.folder / _WEIGHTS, save(weights))
        contents = {"parts": self._parts, "words": self._record.words(), "weights": list(weights)}
        index = {"format": FORMAT, "version": VERSION, "facts": facts, **contents}
        write_atomically(self.folder / _INDEX, json.dumps(index, indent=1).encode())


def save_run(record: Record, folder: Path) -> None:
    """Write a whole record to a new or empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists; save the run under a new name.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".saving-") as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        Journal(record, draft).flush()
        if folder.exists():
            shutil.copytree(draft, folder, dirs_exist_ok=True)
        else:
            draft.rename(folder)


def load_run(folder: Path) -> Record:
    file = folder / _INDEX
    if not file.is_file():
        raise DataError(f"{folder} is not a saved run: it has no {_INDEX}.")
    try:
        index = json.loads(file.read_bytes())
        if index["format"] != FORMAT:
            raise ValueError(f"its format is {index['format']!r}")
        if index["version"] > VERSION:
            raise ValueError(f"it has format version {index['version']}, which needs a newer labkit")
        record = Record(Facts(**index["facts"]))
        parts, words, weights = list(index["parts"]), list(index["words"]), list(index["weights"])
        for part in parts:
            file = folder / Path(part).name
            record.add(_read_part(file, words))
        if weights:
            file = folder / _WEIGHTS
            tensors = load(file.read_bytes())
            record.weights = {name: tensors[name] for name in weights}
    except KeyError as error:
        raise DataError(f"{file} cannot be read: it lacks {error}.") from None
    except (OSError, ValueError, TypeError, IndexError, SafetensorError) as error:
        raise DataError(f"{file} cannot be read: {error}.") from None
    return record


def _read_part(file: Path, words: list[str]) -> Batch:
    tensors = load(file.read_bytes())
    present = {name.partition(".")[0] for name in tensors}
    tables = {table: {name: tensors[f"{table}.{name}"] for name in TABLES[table]} for table in present}
    return Batch(tables, words)
