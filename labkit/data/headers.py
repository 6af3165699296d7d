"""Finding the table among a file's rows: its titles, its header if it has one, and its columns."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path

from labkit.data.columns import Column, Table, is_word
from labkit.data.delimited import Row, read_rows
from labkit.data.labels import LABEL_NAMES
from labkit.data.notes import note
from labkit.data.numerals import is_number
from labkit.errors import DataError

_SAMPLE_ROWS = 1000
_FEW_COPIES = 0.25  # of the rows


def table_in(
    file: Path, label: str | int | None = None, names: Collection[str] = (), categories: Collection[str] = ()
) -> Table:
    """The table in a file. A row with `label` or all of `names` is a header; `categories` mark a sample."""
    rows = read_rows(file)
    width = _usual_width(rows)
    titles = []
    while rows and _is_title(rows[0].cells, width, names, categories):
        titles.append(rows.pop(0))
    if not rows:
        raise DataError(f"{file} has no table: it needs a row for each sample.")
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(f"{file}, line {line}: it has {len(cells)} values, and the other lines {width}.")
    notes = note("Passed over as titles", [f"line {title.line}" for title in titles])

    first, *below = (row.cells[:width] for row in rows[:_SAMPLE_ROWS])
    is_certain = _has_names(first, [label] if isinstance(label, str) else names)
    has_header = is_certain or _is_header(first, below, categories)
    if not is_certain and _is_doubtful(first, below, has_header):
        meaning = "the columns' names" if has_header else "a sample, and not as the columns' names"
        notes.append(f"Line {rows[0].line} is taken as {meaning}.")
    if has_header:
        rows = [row for row in rows if row.cells[:width] != first]  # files that were joined repeat it
    if not rows:
        raise DataError(f"{file} has no table: it needs a row for each sample.")

    columns = _columns(rows, first if has_header else [""] * width)
    if has_header and not first[0]:
        row_names = columns.pop(0)  # as pandas and R write them
        if not row_names.is_empty:
            notes.append("The first column has no name, so it is left out as the rows' numbers.")
    return Table(str(file), columns, has_header, [row.line for row in rows], notes)


def _usual_width(rows: list[Row]) -> int:
    [(width, _)] = Counter(len(row.cells) for row in rows).most_common(1)
    return width


def _columns(rows: list[Row], names: list[str]) -> list[Column]:
    cells_by_column = zip(*(row.cells[: len(names)] for row in rows), strict=True)
    return [
        Column(name or str(position), cells, is_named=bool(name))
        for position, (name, cells) in enumerate(zip(names, cells_by_column, strict=True), start=1)
    ]


def _is_title(cells: list[str], width: int, names: Collection[str], categories: Collection[str]) -> bool:
    filled = [cell for cell in cells if cell]
    is_short = len(cells) < width or len(filled) == 1 < width
    is_expected = (len(cells) == width and filled[0] in categories) or _has_names(cells, names)
    return is_short and not is_number(filled[0]) and not is_expected


def _has_names(cells: list[str], names: Collection[str]) -> bool:
    return bool(names) and {name.strip().casefold() for name in names} <= {cell.casefold() for cell in cells}


def _is_header(first: list[str], below: list[list[str]], categories: Collection[str]) -> bool:
    """Whether the first row names the columns: a name stands over numbers, or is unlike the words below."""
    if not below:
        return False
    if _counts_from_zero(first):
        return True
    familiar = _familiar_words(first, below, categories)
    if any(map(is_number, first)):
        # Names may be years, and a column called y may hold y and n.
        return _is_over_numbers(first, below) and set(familiar) <= set(LABEL_NAMES)
    if _is_over_numbers(first, below):
        return True
    new_words = set(filter(is_word, first)) - set(familiar)
    return len(new_words) > len(familiar)


def _familiar_words(first: list[str], below: list[list[str]], categories: Collection[str]) -> list[str]:
    """The row's words that come again in their columns, as a sample's do and a header's do not."""
    if below.count(first) < _FEW_COPIES * len(below):
        below = [cells for cells in below if cells != first]  # files that were joined repeat their header
    return [
        cell
        for at, cell in enumerate(first)
        if is_word(cell) and (cell in categories or any(cells[at] == cell for cells in below))
    ]


def _counts_from_zero(cells: list[str]) -> bool:
    """As pandas names the columns of a table that has no names."""
    filled = [cell for cell in cells if cell]
    return len(filled) > 3 and filled == [str(position) for position in range(len(filled))]


def _is_over_numbers(first: list[str], below: list[list[str]]) -> bool:
    """Whether the row has a word above a column of numbers."""
    return any(
        Column(cell, tuple(cells[at] for cells in below if cells != first)).is_meant_as_numbers
        for at, cell in enumerate(first)
        if is_word(cell)
    )


def _is_doubtful(first: list[str], below: list[list[str]], has_header: bool) -> bool:
    """Whether the first row could well be the other thing, so that the user should hear of the choice."""
    if not has_header:
        return bool(below) and not any(map(is_number, first))
    if _counts_from_zero(first) or any(cell.casefold() in LABEL_NAMES for cell in first):
        return False
    return any(map(is_number, first)) or not _is_over_numbers(first, below)
