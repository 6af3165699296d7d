"""From the bytes of a CSV or TSV file, as people and spreadsheets save them, to rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from labkit.data.numerals import is_number
from labkit.errors import DataError
from labkit.text import decode

_MOST_BYTES = 256 << 20
_SAMPLE_CHARACTERS = 1 << 18  # of the start of a file, to find its separator
_SAMPLE_ROWS = 200
_NOT_DATA = ("# ", "sep=")  # a comment, and Excel's note of the separator
_DOS_END_OF_FILE = "\x1a"
_SEPARATORS = "\t;|,"  # a comma comes last: it may be a decimal one
_QUOTED_CELL = re.compile(r'(?<![^\t;|,\r\n]) *"(?:[^"]|"")*+"(?= *(?:[\t;|,\r\n]|$))')


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_rows(file: Path) -> list[Row]:
    try:
        if file.stat().st_size > _MOST_BYTES:
            raise DataError(
                f"{file} is larger than {_MOST_BYTES >> 20} MiB; save its arrays as an .npz file."
            )
        text = decode(file.read_bytes()).rstrip(_DOS_END_OF_FILE)
        rows = list(_split(text, _separator(text)))
    except OSError as error:
        raise DataError(f"{file} cannot be read: {error.strerror}.") from None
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
    """Of the separators with which most rows form a table, the first that sets numbers apart.

    If none does, the one that fits most rows, and then gives most columns.
    `csv.Sniffer`, which pandas uses too, fails on tables with a title or with uneven rows.
    """
    sample = _QUOTED_CELL.sub(_without_separators, text[:_SAMPLE_CHARACTERS])
    fits = {}
    for separator in _SEPARATORS:
        rows = [row.cells for row in islice(_split(sample, separator), _SAMPLE_ROWS)]
        for width, count in Counter(map(len, rows)).most_common(1):
            if width > 1 and count > len(rows) / 2:
                rows_with_numbers = sum(any(map(is_number, cells)) for cells in rows)
                if rows_with_numbers >= count / 2:
                    return separator
                fits[separator] = (count, width)
    return max(fits, key=lambda separator: fits[separator], default="\t")


def _without_separators(quoted: re.Match[str]) -> str:
    """A stand-in for a quoted cell, which no separator splits."""
    inside = quoted[0].strip(' "')
    if not inside or inside.startswith(_NOT_DATA):
        return '""'
    return "0" if is_number(inside) else "text"
