"""Opens runs of format version 1, by turning their index into today's in memory.

Their other files are read as they are, and nothing is written to their folder. What this module says of
version 1 is frozen: it must not follow changes to the tables or the stores.
"""

import hashlib
import json
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel

from labkit.record.events import EventBatch
from labkit.record.index import Header, Index
from labkit.record.record import row_count

_TABLES = {
    "steps": {
        "rank": "int32", "step": "int64", "epoch": "int32", "start": "float64", "end": "float64",
        "samples": "int32", "loss": "float64", "lr": "float64", "staleness": "int32",
    },
    "spans": {
        "role": "text", "rank": "int32", "lane": "text", "step": "int64", "phase": "text",
        "start": "float64", "end": "float64", "bytes": "int64", "key": "text", "peer": "int32",
    },
    "epochs": {
        "epoch": "int32", "time": "float64", "loss": "float64", "accuracy": "float64",
        "top_k_accuracy": "float64",
    },
    "updates": {
        "server": "int32", "key": "text", "offset": "int64", "size": "int64", "version": "int64",
        "rank": "int32", "step": "int64", "staleness": "int32", "time": "float64",
    },
    "metrics": {
        "role": "text", "rank": "int32", "step": "int64", "time": "float64", "name": "text",
        "value": "float64",
    },
    "usage": {
        "role": "text", "rank": "int32", "time": "float64", "cpu_seconds": "float64",
        "host_load": "float32", "memory": "int64", "gpu_load": "float32", "gpu_memory": "int64",
    },
    "replicas": {"rank": "int32", "step": "int64", "identical": "int8", "value": "float32"},
}  # fmt: skip
_DEFAULT_OF_DTYPE = {"text": "", "int8": 0, "int32": -1, "int64": -1, "float32": None, "float64": None}
_WAITS_FOR_OTHERS = {"dist_async": "never", "dist_ssp": "at times", "local_sgd": "at times"}  # by store
_FIXED_AT_START = ("name", "created", "owner", "settings", "source")  # these facts never changed in a run


class _Facts(BaseModel, extra="allow"):
    settings: dict[str, Any]


class _Checkpoint(BaseModel):
    file: str
    step: int
    facts: list[dict[str, Any]]


class _Index(Header):
    facts: _Facts
    parts: list[str]
    words: list[str]
    weights: list[str]
    checkpoint: _Checkpoint | None = None


def migrate_index(saved: dict[str, Any]) -> Index:
    """The index of a version 1 run, as version 2 has it, but with no checksums."""
    old = _Index.model_validate(saved)
    entries = {
        "format": old.format,
        "version": old.version,
        "facts": _info(dict(old.facts)),
        "tables": {name: _table(dtypes) for name, dtypes in _TABLES.items()},
        "words": old.words,
        "parts": [PurePosixPath(part).name for part in old.parts],
        "weights": old.weights,
        "checkpoint": _checkpoint(old.checkpoint) if old.checkpoint else None,
        "files": {},
    }
    return Index.model_validate(entries)


def check_part(part: EventBatch) -> None:
    """Raise `ValueError` unless the rows are well formed. With no checksums, only this shows damage."""
    for table, rows in part.tables.items():
        if rows.keys() != _TABLES.get(table, {}).keys():
            raise ValueError(f"its columns of {table} are not those of format version 1")
        shape = (row_count(rows),)
        for name, dtype in _TABLES[table].items():
            column = rows[name]
            is_text = dtype == "text"
            if column.shape != shape or column.dtype != ("int32" if is_text else dtype):
                raise ValueError(f"its column {table}.{name} has the wrong length or dtype")
            if is_text and (column.min() < 0 or column.max() >= len(part.words)):
                raise ValueError(f"its column {table}.{name} has words that run.json lacks")


def _info(facts: dict[str, Any]) -> dict[str, Any]:
    kvstore = str(facts["settings"].get("kvstore"))  # a run of `spmd` has none
    added = {"id": _stable_id(facts), "waits_for_others": _WAITS_FOR_OTHERS.get(kvstore, "each step")}
    return facts | added


def _stable_id(facts: dict[str, Any]) -> str:
    """The same wherever the folder is, and whenever it is opened, even while the run goes on."""
    fixed = json.dumps([facts.get(name) for name in _FIXED_AT_START], sort_keys=True)
    return hashlib.blake2b(fixed.encode(), digest_size=16).hexdigest()


def _table(dtypes: dict[str, str]) -> dict[str, Any]:
    columns = [
        {"name": name, "dtype": dtype, "default": _DEFAULT_OF_DTYPE[dtype]} for name, dtype in dtypes.items()
    ]
    return {"columns": columns, "sorted_by": []}  # version 1 saved no order


def _checkpoint(old: _Checkpoint) -> dict[str, Any]:
    return {"file": PurePosixPath(old.file).name, "step": old.step, "facts": old.facts}
