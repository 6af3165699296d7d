"""CSV and TSV, as people and spreadsheets save them. Where a file could mean two things, it says so."""

import csv
import io
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from labkit.data.dataset import Samples
from labkit.data.numerals import BadNumber, is_number, values_of
from labkit.device import Array
from labkit.errors import DataError, did_you_mean
from labkit.text import decode

_MOST_BYTES = 256 << 20
_SAMPLE_CHARACTERS = 1 << 18  # of the start of a file, to find its separator
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 50  # of a column, to tell whether it holds words
_NOT_DATA = ("# ", "sep=")  # a comment, and Excel's note of the separator
_DOS_END_OF_FILE = "\x1a"
_LABEL_NAMES = ("label", "class", "target", "y")
_MISSING = {"nan", "na", "n/a", "null", "?", "inf"}


class Row(NamedTuple):
    line: int
    cells: list[str]


class Column(NamedTuple):
    name: str  # with no header, its position from 1
    cells: tuple[str, ...]


class Table(NamedTuple):
    file: Path
    lines: list[int]  # each sample's line in the file
    columns: list[Column]
    has_header: bool


def read_table(file: Path, label: str | int | None) -> Samples:
    table = _find_table(file, _read_rows(file), label)
    features = list(table.columns)
    labels = features.pop(_label_position(table, label))
    if "" in labels.cells:
        line = table.lines[labels.cells.index("")]
        raise DataError(f"{file}, line {line}: column {labels.name} has no label.")
    if not features:
        raise DataError(f"{file} has only labels, and no features.")
    y: Array
    if all(map(is_number, set(labels.cells))):
        values = _numbers(table, [*features, labels])
        x, y = values[:, :-1], values[:, -1]
        if (y == np.round(y)).all():
            y = y.astype("int64")
    else:
        x, y = _numbers(table, features), labels.cells
        _check_spellings(file, labels)
    names = [column.name.casefold() for column in features] if table.has_header else None
    return replace(Samples.checked(str(file), x, y), columns=names)


def _read_rows(file: Path) -> list[Row]:
    if file.stat().st_size > _MOST_BYTES:
        raise DataError(f"{file} is larger than {_MOST_BYTES >> 20} MiB; save its arrays as an .npz file.")
    text = decode(file.read_bytes()).rstrip(_DOS_END_OF_FILE)
    try:
        rows = list(_split(text, _separator(text)))
    except csv.Error as error:
        raise DataError(f"{file} cannot be read as a table: {error}.") from None
    if not rows or "\0" in text:
        raise DataError(f"{file} is empty, or is not text.")
    return rows


def _split(text: str, separator: str) -> Iterator[Row]:
    """The lines as cells, but for empty lines and comments."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells) and not cells[0].startswith(_NOT_DATA):
            yield Row(reader.line_num, cells)


def _separator(text: str) -> str:
    """The first separator with which most rows form a table. A comma comes last: it may be a decimal one.

    `csv.Sniffer`, which pandas uses too, fails on tables with a title or with uneven rows.
    """
    for separator in "\t;|,":
        rows = islice(_split(text[:_SAMPLE_CHARACTERS], separator), _SAMPLE_ROWS)
        widths = Counter(len(row.cells) for row in rows)
        if any(width > 1 and count > widths.total() / 2 for width, count in widths.items()):
            return separator
    return "\t"


def _find_table(file: Path, rows: list[Row], label: str | int | None) -> Table:
    """Pass over the titles, find the header if there is one, and turn the other rows into columns."""
    [(width, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    while rows and _is_title(rows[0].cells, width):
        del rows[0]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(f"{file}, line {line}: it has {len(cells)} values, and the other lines {width}.")
    if len(rows) < 2 or width < 2:
        raise DataError(f"{file} has no table: it needs a row for each sample, with features and a label.")
    has_header = _is_header(rows[0].cells, rows[1].cells, label)
    if has_header:
        names = rows[0].cells[:width]
        rows = [row for row in rows if row.cells[:width] != names]  # files that were joined repeat it
    else:
        names = [str(position) for position in range(1, width + 1)]
    cells_by_column = zip(*(row.cells[:width] for row in rows), strict=True)
    columns = [Column(name, cells) for name, cells in zip(names, cells_by_column, strict=False)]
    if not names[0]:
        columns = columns[1:]  # the row numbers that pandas writes
    columns = [column for column in columns if any(column.cells)]  # spreadsheets leave empty ones
    return Table(file, [row.line for row in rows], columns, has_header)


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    is_short = len(cells) < width or len(filled) == 1 < width
    return is_short and not is_number(filled[0])


def _is_header(first: list[str], second: list[str], label: str | int | None) -> bool:
    """Whether the first row names the columns."""
    if isinstance(label, str) and label in first:
        return True
    filled = [cell for cell in first if cell]
    if len(filled) > 3 and filled == [str(position) for position in range(len(filled))]:
        return True  # as pandas names the columns of a table that has no names
    if any(cell.lower() in _MISSING for cell in first):
        return False
    pairs = zip(first, second, strict=False)
    return any(above and not is_number(above) and is_number(below) for above, below in pairs)


def _label_position(table: Table, label: str | int | None) -> int:
    file, columns = table.file, table.columns
    if isinstance(label, int):
        if not -len(columns) <= label < len(columns):
            raise DataError(f"{file} has {len(columns)} columns, so label={label} is not one of them.")
        return label
    names = [column.name.casefold() for column in columns]
    if table.has_header and label is not None:
        wanted = label.strip().casefold()
        if names.count(wanted) != 1:
            hint = did_you_mean(label, [column.name for column in columns])
            raise DataError(f"{file} needs exactly one column {label!r}.{hint}")
        return names.index(wanted)
    by_name = [position for position, name in enumerate(names) if name in _LABEL_NAMES]
    of_words = [position for position, column in enumerate(columns) if _holds_words(column)]
    ends = {0, len(columns) - 1} if columns else set()
    of_class_numbers = [position for position in ends if _holds_class_numbers(columns[position])]
    # With no header to look a name up in, only a column of words is plainly the one that was meant.
    guesses = [by_name, of_words, of_class_numbers] if label is None else [of_words]
    for positions in guesses:
        if len(positions) == 1:
            return positions[0]
    raise DataError(f"{file}: it is not clear which column has the labels; give label= its name or position.")


def _holds_words(column: Column) -> bool:
    return not any(map(is_number, column.cells[:_SAMPLE_CELLS]))


def _holds_class_numbers(column: Column) -> bool:
    return all(map(str.isdecimal, column.cells)) and len(set(column.cells)) > 1


def _check_spellings(file: Path, labels: Column) -> None:
    """Refuse "Yes" beside "yes", which would silently become two classes."""
    folded = {each: unicodedata.normalize("NFKC", each).casefold().rstrip(".") for each in set(labels.cells)}
    spellings = Counter(folded.values())
    alike = sorted(each for each in folded if spellings[folded[each]] > 1)
    if alike:
        raise DataError(f"{file}: the labels {alike} differ only in case or form; spell each class one way.")


def _numbers(table: Table, columns: list[Column]) -> Array:
    """The columns' values, with a row for each sample."""
    distinct = dict.fromkeys(cell for column in columns for cell in dict.fromkeys(column.cells))
    try:
        values = values_of(list(distinct))
    except BadNumber as bad:
        column = next(column for column in columns if bad.cell in column.cells)
        line = table.lines[column.cells.index(bad.cell)]
        raise DataError(
            f"{table.file}, line {line}, column {column.name}: {bad.cell!r} {bad.problem}."
        ) from None
    return np.array([[values[cell] for cell in column.cells] for column in columns]).T
