"""Writes a run to its folder, in an order that a crash at any moment cannot spoil.

1. New rows, new weights and a new checkpoint each go into a file with a new name.
2. The index is replaced. From this moment those files are the run; until it, the old ones were.
3. The new weights take the name of the old, and the old checkpoint is deleted.

docs/formats.md describes the folder. Nothing in it is pickled.
"""

import errno
import shutil
import tempfile
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from labkit.record.atomic_files import write_atomically
from labkit.record.busy_files import patiently
from labkit.record.checkpoint import Checkpoint
from labkit.record.index import (
    FORMAT,
    INDEX_FILE,
    OUTPUT_FILE,
    VERSION,
    WEIGHTS_FILE,
    CheckpointEntry,
    Index,
    TableEntry,
    encode_index,
    pending_weights_file,
)
from labkit.record.loading import holds_run, read_checkpoint, read_spans, read_unknown_file
from labkit.record.record import Record, row_count
from labkit.record.tensor_files import FileEntry, Tensors, encode_tensors


class Journal:
    """Keeps a folder up to date with a record that is still growing.

    Unless the folder `is_copy` of the run's own, the record then lets go of its checkpoint and its
    oldest spans, and reads them back from there when they are wanted.
    """

    def __init__(self, record: Record, folder: Path, is_copy: bool = False):
        self.folder = folder
        self._record = record
        self._is_copy = is_copy
        self._index_written_at: int | None = None
        self._tables = {name: TableEntry.of(table) for name, table in record.tables.items()}
        self._rows_saved = dict.fromkeys(record.tables, 0)
        self._lines_saved = 0
        self._file_numbers = {"part": count(), "checkpoint": count()}
        # What the next index lists:
        self._files: dict[str, FileEntry] = {}
        self._parts: list[str] = []
        self._weight_names: list[str] = []
        self._weights_written: Tensors = {}
        self._checkpoint: CheckpointEntry | None = None
        # What is left to do once that index is written:
        self._pending_weights: Path | None = None
        self._obsolete: set[Path] = set()

    def flush(self, **final: Any) -> None:
        """Save what is new.

        `final` overrides fields of the info, so that a run can be saved as ended before it is seen to end.
        """
        record = self._record
        # The info is taken first, so that it never says "finished" of rows that are still to come.
        info = vars(record.info) | record.unknown.info | final
        info["regroups"] = [vars(regroup) for regroup in info["regroups"]]
        checkpoint = record.checkpoint() if self._is_copy else record.unsaved
        self._check_folder_is_ours()
        self._copy_unknown_files()
        self._write_rows()
        self._write_output()
        self._write_weights(record.weights)
        self._write_checkpoint(checkpoint)
        index = self._index(info)
        write_atomically(self.folder / INDEX_FILE, encode_index(index))
        self._index_written_at = self._index_changed_at()
        if not self._is_copy:
            record.read_checkpoint = partial(read_checkpoint, self.folder, index.run_id)
            record.let_go_of(checkpoint)
            record.shed_spans(self._rows_saved["spans"], partial(read_spans, self.folder, index))
        self._name_weights()
        self._delete_obsolete()

    def _check_folder_is_ours(self) -> None:
        """If it was deleted, a later run of the same name may have made it anew."""
        is_untouched = self._index_written_at in (None, self._index_changed_at())
        if not (is_untouched or holds_run(self.folder, self._record.info.id)):
            raise FileNotFoundError(errno.ENOENT, "its folder was deleted")

    def _index_changed_at(self) -> int:
        index = self.folder / INDEX_FILE
        return index.stat().st_mtime_ns if index.exists() else -1

    def _index(self, info: dict[str, Any]) -> Index:
        return Index.model_construct(
            format=FORMAT,
            version=VERSION,
            facts=info,
            tables=self._tables,
            words=self._record.words(),
            parts=list(self._parts),
            weights=self._weight_names,
            checkpoint=self._checkpoint,
            files=dict(self._files),
            **self._record.unknown.entries,
        )

    def _copy_unknown_files(self) -> None:
        for file, entry in self._record.unknown.files.items():
            if file.name not in self._files:
                content = read_unknown_file(file, self._record.info.id, entry)
                write_atomically(self.folder / file.name, content)
                self._files[file.name] = entry

    def _write_rows(self) -> None:
        tensors: Tensors = {}
        rows_saved = dict(self._rows_saved)
        for table in rows_saved:
            rows = self._record.rows_from(table, rows_saved[table])
            if row_count(rows):
                tensors |= {f"{table}.{name}": column for name, column in rows.items()}
                rows_saved[table] += row_count(rows)
        if tensors:
            self._parts.append(self._write_numbered("part", tensors))
            self._rows_saved = rows_saved  # only now, so that the next flush tries again if the write fails

    def _write_output(self) -> None:
        if lines := self._record.output[self._lines_saved :]:
            with open(self.folder / OUTPUT_FILE, "a", encoding="utf-8") as file:
                file.writelines(f"{line}\n" for line in lines)
            self._lines_saved += len(lines)

    def _write_weights(self, weights: Tensors) -> None:
        if not weights or weights is self._weights_written:
            return
        content, entry = encode_tensors(weights, self._record.info.id)
        if entry != self._files.get(WEIGHTS_FILE):
            file = self.folder / pending_weights_file(entry)
            write_atomically(file, content)
            if self._pending_weights:  # an earlier flush failed before it gave them their name
                self._obsolete.add(self._pending_weights)
            self._pending_weights = file
            self._files[WEIGHTS_FILE] = entry
        self._weight_names = list(weights)
        self._weights_written = weights

    def _write_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint is None:
            return
        file = self._write_numbered("checkpoint", checkpoint.tensors)
        if self._checkpoint:
            del self._files[self._checkpoint.file]
            self._obsolete.add(self.folder / self._checkpoint.file)
        self._checkpoint = CheckpointEntry(file=file, step=checkpoint.step, facts=checkpoint.info)

    def _write_numbered(self, kind: str, tensors: Tensors) -> str:
        """Write a file such as part-00007.safetensors, and return its name."""
        names = (f"{kind}-{number:05}.safetensors" for number in self._file_numbers[kind])
        name = next(name for name in names if name not in self._files)  # an unknown file may have it
        content, entry = encode_tensors(tensors, self._record.info.id)
        write_atomically(self.folder / name, content)
        self._files[name] = entry
        return name

    def _name_weights(self) -> None:
        if self._pending_weights:
            patiently(partial(self._pending_weights.replace, self.folder / WEIGHTS_FILE))
            self._pending_weights = None

    def _delete_obsolete(self) -> None:
        for file in list(self._obsolete):
            with suppress(PermissionError):  # on Windows, while it is read; the next flush tries again
                file.unlink(missing_ok=True)
                self._obsolete.remove(file)


def save_run(record: Record, folder: Path) -> None:
    """Write a whole record to a new or empty folder."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} already exists; save the run under a new name.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".saving-") as scratch:
        draft = Path(scratch, "run")
        draft.mkdir()
        Journal(record, draft, is_copy=True).flush()
        if folder.exists():
            _move_files(draft, folder)
        else:
            patiently(lambda: draft.rename(folder))


def _move_files(draft: Path, folder: Path) -> None:
    """The index goes last, so that it never lists a file that is not there yet."""
    for file in list(draft.iterdir()):
        if file.name != INDEX_FILE:
            patiently(partial(shutil.move, file, folder / file.name))
    write_atomically(folder / INDEX_FILE, (draft / INDEX_FILE).read_bytes())
