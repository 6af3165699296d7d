"""`run.json`, the index of a saved run: its info, its tables' columns, and its other files.

Since the index describes the run, a table, a column or a field can be added with no new format version.
"""

import dataclasses
import json
import math
import zlib
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, TypeAdapter, field_validator, model_validator

from labkit.record.record import RunInfo
from labkit.record.regroups import Regroup
from labkit.record.schema import TEXT, Column, Table
from labkit.record.tensor_files import DTYPES, FileEntry

FORMAT = "labkit-run"
VERSION = 2
INDEX_FILE = "run.json"
WEIGHTS_FILE = "weights.safetensors"
OUTPUT_FILE = "output.log"  # plain text that only grows, so the index does not list it

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]  # it cannot lead out of the folder

_COLUMN_DTYPES = {TEXT, *DTYPES.values()} - {"bfloat16"}  # which only weights have
_RUN_INFO = TypeAdapter(RunInfo)
_REGROUPS = TypeAdapter(list[Regroup])
_INFO_FIELDS = {field.name for field in dataclasses.fields(RunInfo)}


class ColumnEntry(BaseModel):
    name: str
    dtype: str
    default: str | bool | int | float | None  # None stands for NaN, which JSON lacks

    @classmethod
    def of(cls, name: str, column: Column) -> Self:
        is_nan = isinstance(column.default, float) and math.isnan(column.default)
        return cls(name=name, dtype=column.dtype, default=None if is_nan else column.default)

    def as_column(self) -> Column:
        return Column(self.dtype, math.nan if self.default is None else self.default)

    @field_validator("dtype")
    @classmethod
    def _is_known(cls, dtype: str) -> str:
        if dtype not in _COLUMN_DTYPES:
            raise ValueError(f"a column of {dtype} needs a newer labkit")
        return dtype


class TableEntry(BaseModel):
    columns: Annotated[list[ColumnEntry], Field(min_length=1)]
    sorted_by: list[str]

    @classmethod
    def of(cls, table: Table) -> Self:
        columns = [ColumnEntry.of(name, column) for name, column in table.columns.items()]
        return cls(columns=columns, sorted_by=list(table.sorted_by))

    def as_table(self) -> Table:
        return Table({column.name: column.as_column() for column in self.columns}, tuple(self.sorted_by))


class CheckpointEntry(BaseModel):
    file: FileName
    step: int
    facts: list[dict[str, Any]]  # by rank


class Header(BaseModel):
    """What the index of every format version has."""

    format: str
    version: Annotated[int, Field(ge=1)]


class Index(Header, extra="allow"):
    """Entries that a later labkit has added are in `model_extra`."""

    facts: dict[str, Any]  # the fields of `RunInfo`, under the key that users' programs read
    tables: dict[str, TableEntry]
    words: list[str]  # text columns hold positions in this list
    parts: list[FileName]  # the files of rows, in order
    weights: list[str]  # the names of the arrays in the weights file, in the model's order
    checkpoint: CheckpointEntry | None
    files: dict[FileName, FileEntry]  # every file but the index; none, in a run from version 1

    @property
    def run_id(self) -> str:
        return self.facts["id"]

    def run_info(self) -> RunInfo:
        """Fields that the run lacks get their defaults."""
        info = RunInfo(**{name: value for name, value in self.facts.items() if name in _INFO_FIELDS})
        info.regroups = _REGROUPS.validate_python(info.regroups)
        return info

    def unknown_info(self) -> dict[str, Any]:
        return {name: value for name, value in self.facts.items() if name not in _INFO_FIELDS}

    def known_files(self) -> set[str]:
        names = set(self.parts)
        if self.weights:
            names.add(WEIGHTS_FILE)
        if self.checkpoint:
            names.add(self.checkpoint.file)
        return names

    @field_validator("facts")
    @classmethod
    def _fits_run_info(cls, info: dict[str, Any]) -> dict[str, Any]:
        _RUN_INFO.validate_python(info)
        if "id" not in info or "workers" not in info["settings"]:
            raise ValueError("every run has an id, and a number of workers")
        return info

    @model_validator(mode="after")
    def _has_every_checksum(self) -> Self:
        unlisted = self.known_files() - self.files.keys()
        if unlisted and self.version == VERSION:
            raise ValueError(f"{min(unlisted)} has no checksum")
        return self


def pending_weights_file(entry: FileEntry) -> str:
    """The name that new weights have until the index lists them. Only then do they replace the old ones."""
    return f"weights-{entry.checksum}.safetensors"


def encode_index(index: Index) -> bytes:
    """The content of `run.json`, with its checksum."""
    lines = []
    for key, value in index.model_dump().items():
        # People read the info. The rest grows with the run, and indenting it would make each save slow.
        indent = 1 if key == "facts" else None
        lines.append(f"{json.dumps(key)}: {json.dumps(value, indent=indent)}")
    checksum = _checksum(_json_object(lines))
    return _json_object([*lines, f'"checksum": "{checksum}"'])


def decode_index(content: bytes) -> Index:
    """The index in a `run.json` of this format version. `ValueError` says what is wrong with it."""
    entries = json.loads(content)
    if entries.pop("checksum", None) != _checksum(content):
        raise ValueError("it is damaged or was edited, since its content does not match its checksum")
    return Index.model_validate(entries)


def _json_object(lines: list[str]) -> bytes:
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def _checksum(content: bytes) -> str:
    """CRC-32 of what the JSON says. How it is spaced, ordered and encoded makes no difference."""
    entries = json.loads(content, parse_float=_plainest_number)
    entries.pop("checksum", None)
    canonical = json.dumps(entries, sort_keys=True, separators=(",", ":"))
    return f"{zlib.crc32(canonical.encode()):08x}"


def _plainest_number(text: str) -> float:
    """Some editors write 60.0 as 60 when they indent a file."""
    number = float(text)
    return int(number) if number.is_integer() else number
