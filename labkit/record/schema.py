"""What a table is made of, and how that is read from the class of its rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

TEXT = "text"  # the dtype of a column whose array holds positions in a list of words


class _StoredAs(NamedTuple):
    dtype: str
    default: Any  # unless the field has a default of its own


Int32 = Annotated[int, _StoredAs("int32", -1)]
Int64 = Annotated[int, _StoredAs("int64", -1)]
Float32 = Annotated[float, _StoredAs("float32", math.nan)]
Float64 = Annotated[float, _StoredAs("float64", math.nan)]
Flag = Annotated[bool, _StoredAs("int8", 0)]
Text = Annotated[str, _StoredAs(TEXT, "")]


@dataclass(frozen=True)
class Column:
    dtype: str  # NumPy's name for it, or TEXT
    default: Any  # the value in rows that were saved before this column existed
    meaning: str = ""

    @cached_property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @cached_property
    def array_dtype(self) -> str:
        return "int32" if self.is_text else self.dtype


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]  # in the order of a row's fields
    sorted_by: tuple[str, ...]  # the columns that order its DataFrame
    meaning: str = ""


def table_of(row_class: Any, sorted_by: tuple[str, ...]) -> Table:
    """Read a table from a named tuple whose fields look like `rank: Annotated[Int32, "Its meaning"]`."""
    columns = {}
    for name, annotation in get_type_hints(row_class, include_extras=True).items():
        match get_args(annotation):
            case (_, _StoredAs() as stored, str() as meaning):
                default = row_class._field_defaults.get(name, stored.default)
                columns[name] = Column(stored.dtype, default, meaning)
            case _:
                example = f'{name}: Annotated[Int64, "What it means"]'
                raise TypeError(f"{row_class.__name__}.{name} needs a dtype and a meaning, as in {example}.")
    return Table(columns, sorted_by, row_class.__doc__)


def merge_tables(known: dict[str, Table], saved: dict[str, Table]) -> dict[str, Table]:
    """The tables of a loaded run: all that this labkit knows, and then any more that the run has."""
    tables = dict(known)
    for name, table in saved.items():
        tables[name] = _merge_columns(name, known[name], table) if name in known else table
    return tables


def _merge_columns(table_name: str, known: Table, saved: Table) -> Table:
    for name in known.columns.keys() & saved.columns.keys():
        ours, theirs = known.columns[name], saved.columns[name]
        if ours.is_text != theirs.is_text:
            raise ValueError(f"its column {table_name}.{name} holds {theirs.dtype}, not {ours.dtype}")
    # A column keeps the dtype with which it was saved, so no value is ever rounded.
    return replace(known, columns=known.columns | saved.columns)
