"""Tables that are in memory. Their values become the cells that a file would have, and are read as those."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from labkit.data.columns import Column, Table
from labkit.errors import DataError

_LIKE_THOUSANDS = re.compile(r"-?\d{1,3}\.\d{3}")


def is_frame(source: Any) -> bool:
    """Whether it is a pandas DataFrame. Whoever has one has imported pandas, which is slow to import."""
    return "pandas" in sys.modules and isinstance(source, sys.modules["pandas"].DataFrame)


def table_of_frame(frame: Any) -> Table:
    if frame.empty:
        raise DataError("The DataFrame is empty.")
    has_header = list(frame.columns) != list(range(frame.shape[1]))
    columns = [
        Column(str(name).strip() if has_header else str(position), _cells(values.tolist()))
        for position, (name, values) in enumerate(frame.items(), start=1)
    ]
    return Table("The DataFrame", columns, has_header)


def table_of_rows(rows: Any) -> Table:
    """From a list of dicts, or from a list or an array of rows."""
    rows = rows.tolist() if hasattr(rows, "tolist") else rows
    if isinstance(rows, list | tuple) and rows:
        if all(isinstance(row, Mapping) and row for row in rows):
            return _table_of_dicts(rows)
        if all(map(_is_row, rows)):
            return _table_of_lists(rows)
    raise DataError(
        "Give the samples as a table's path, a DataFrame, a list of dicts or a list of rows. "
        "One sample is a list of one row."
    )


def _is_row(row: Any) -> bool:
    is_sequence = isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim == 1)
    return is_sequence and len(row) > 0 and not any(isinstance(cell, list | tuple) for cell in row)


def _table_of_dicts(rows: Any) -> Table:
    names = dict.fromkeys(name for row in rows for name in row)
    columns = [Column(str(name).strip(), _cells(row.get(name) for row in rows)) for name in names]
    return Table("The list", columns, has_header=True)


def _table_of_lists(rows: Any) -> Table:
    for position, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise DataError(f"The list, row {position}: it has {len(row)} values, and row 0 {len(rows[0])}.")
    by_column = enumerate(zip(*rows, strict=True), start=1)
    columns = [Column(str(position), _cells(values)) for position, values in by_column]
    return Table("The list", columns, has_header=False)


def _cells(values: Iterable[Any]) -> tuple[str, ...]:
    return tuple(map(_cell, values))


def _cell(value: Any) -> str:
    """
    >>> [_cell(value) for value in (None, np.nan, 3.0, 1.234, " red ")]
    ['', '', '3', '1.2340', 'red']
    """
    if isinstance(value, float | np.floating):
        return _numeral(float(value))
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    is_pandas_gap = not isinstance(value, str) and text in ("<NA>", "NaT")
    return "" if value is None or is_pandas_gap else text.strip()


def _numeral(value: float) -> str:
    if np.isnan(value):
        return ""
    text = repr(value).removesuffix(".0")  # pandas turns whole numbers into floats when one is missing
    return text + "0" if _LIKE_THOUSANDS.fullmatch(text) else text  # 1.234 could be read as 1234
