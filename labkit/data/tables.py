"""CSV and TSV, as people and spreadsheets save them. Where a file could mean two things, it says so."""

import csv
import io
import re
import unicodedata
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from labkit.data.dataset import Samples
from labkit.device import Array
from labkit.errors import DataError, did_you_mean

_LIMIT = 256 << 20  # bytes
_LABEL_NAMES = ("label", "class", "target", "y")
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_WITH_POINT = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?<![-+])(?<=[\d.])" + _EXPONENT)
_WITH_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?<![-+])(?<=[\d,])" + _EXPONENT)
_GROUPING = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")

Row = tuple[int, list[str]]  # a line's number, and its cells


def read_table(file: Path, label: str | int | None) -> Samples:
    rows = _rows(file)
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while rows and _is_title(rows[0][1], width):
        del rows[0]
    for line, cells in rows:
        if len(cells) < width or any(cells[width:]):
            raise DataError(f"{file}, line {line}: it has {len(cells)} values, and the other lines {width}.")
    if len(rows) < 2 or width < 2:
        raise DataError(f"{file} has no table: it needs a row for each sample, with features and a label.")
    header = rows.pop(0)[1][:width] if _is_header(rows[0][1], rows[1][1], label) else None
    rows = [row for row in rows if row[1][:width] != header]  # as when files are joined
    lines, columns = [line for line, _ in rows], list(zip(*(cells[:width] for _, cells in rows), strict=True))
    # Spreadsheets leave empty columns, and pandas an unnamed one of row numbers.
    kept = [n for n, cells in enumerate(columns) if any(cells) and not (header and n == 0 and not header[0])]
    names, columns = [header[n] if header else f"{n + 1}" for n in kept], [columns[n] for n in kept]
    which = _label_column(file, names, columns, label, header is not None)
    labels, name = columns.pop(which), names.pop(which)
    if "" in labels:
        raise DataError(f"{file}, line {lines[labels.index('')]}: column {name} has no label.")
    if not columns:
        raise DataError(f"{file} has only labels, and no features.")
    if all(map(_is_number, set(labels))):
        values = _numbers(file, lines, [*names, name], [*columns, labels])
        x, y = values[:, :-1], values[:, -1]
        y = y.astype("int64") if (y == np.round(y)).all() else y
    else:
        x, y = _numbers(file, lines, names, columns), labels
        gists = {each: unicodedata.normalize("NFKC", each).casefold().rstrip(".") for each in set(labels)}
        spellings = Counter(gists.values())
        if twins := sorted(each for each, gist in gists.items() if spellings[gist] > 1):
            raise DataError(
                f"{file}: the labels {twins} differ only in case or form; spell each class one way."
            )
    return replace(Samples.checked(str(file), x, y), columns=[*map(str.casefold, names)] if header else None)


def _rows(file: Path) -> list[Row]:
    """Its lines that are not empty, split by whichever separator gives the most regular table."""
    if file.stat().st_size > _LIMIT:
        raise DataError(f"{file} is larger than {_LIMIT >> 20} MiB; save its arrays as an .npz file.")
    content = file.read_bytes()
    try:
        text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeError:
        text = content.decode("cp1252", "replace")  # what Excel writes on Western Windows
    text = text.rstrip("\x1a")

    def split(text: str, separator: str) -> list[Row]:
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
        return [
            (line, cells) for line, cells in rows if any(cells) and not cells[0].startswith(("# ", "sep="))
        ]

    def regularity(separator: str) -> float:
        widths = Counter(len(cells) for _, cells in split(text[: 1 << 18], separator)[:200])
        return max((count / widths.total() for width, count in widths.items() if width > 1), default=0)

    try:  # Of separators that do about equally well, the comma comes last: it may be a decimal one.
        rows = split(text, max("\t;|,", key=lambda separator: regularity(separator) > 0.5))
    except csv.Error as error:
        raise DataError(f"{file} cannot be read as a table: {error}.") from None
    if not rows or "\0" in text:
        raise DataError(f"{file} is empty, or is not text.")
    return rows


def _plain(cell: str) -> str:
    return _GROUPING.sub("", cell).replace("\N{MINUS SIGN}", "-")


def _is_number(cell: str) -> bool:
    cell = _plain(cell)
    return any(map(str.isdigit, cell)) and bool(_WITH_POINT.fullmatch(cell) or _WITH_COMMA.fullmatch(cell))


def _is_title(cells: list[str], width: int) -> bool:
    filled = [cell for cell in cells if cell]
    return (len(cells) < width or len(filled) == 1 < width) and not _is_number(filled[0])


def _is_header(first: list[str], second: list[str], label: str | int | None) -> bool:
    """Words above numbers; or the column numbers that pandas writes for a table with no names."""
    words = [not _is_number(a) for a, b in zip(first, second, strict=False) if a and _is_number(b)]
    counting = [cell for cell in first if cell]
    numbered = len(counting) > 3 and counting == [str(n) for n in range(len(counting))]
    missing = {"nan", "na", "n/a", "null", "?", "inf"} & {cell.lower() for cell in first}
    return numbered or (any(words) and not missing) or (isinstance(label, str) and label in first)


def _label_column(
    file: Path, names: list[str], columns: list[tuple[str, ...]], label: str | int | None, named: bool
) -> int:
    folded = [name.casefold() for name in names]
    if isinstance(label, int):
        if not -len(names) <= label < len(names):
            raise DataError(f"{file} has {len(names)} columns, so label={label} is not one of them.")
        return label
    if named and label is not None:
        if folded.count(label.strip().casefold()) != 1:
            raise DataError(f"{file} needs exactly one column {label!r}.{did_you_mean(label, names)}")
        return folded.index(label.strip().casefold())
    by_name = [n for n, name in enumerate(folded) if name in _LABEL_NAMES]
    worded = [n for n, cells in enumerate(columns) if not any(map(_is_number, cells[:50]))]
    ends = [
        n for n in {0, len(names) - 1} if all(map(str.isdecimal, columns[n])) and len(set(columns[n])) > 1
    ]
    for candidates in (by_name, worded, ends):
        if len(candidates) == 1 and (label is None or candidates is worded):
            return candidates[0]
    raise DataError(f"{file}: it is not clear which column has the labels; give label= its name or position.")


def _numbers(file: Path, lines: list[int], names: list[str], columns: list[tuple[str, ...]]) -> Array:
    """One decimal mark serves the whole file, and any value that can be read only one way settles it."""

    def complain(cell: str, what: str) -> DataError:
        n = next(n for n, column in enumerate(columns) if cell in column)
        return DataError(f"{file}, line {lines[columns[n].index(cell)]}, column {names[n]}: {cell!r} {what}.")

    cells = {cell: _plain(cell) for column in columns for cell in dict.fromkeys(column)}
    if (bad := next((cell for cell in cells if not _is_number(cell)), None)) is not None:
        raise complain(bad, "is not a number")
    only_comma = [cell for cell, plain in cells.items() if not _WITH_POINT.fullmatch(plain)]
    only_point = [cell for cell, plain in cells.items() if not _WITH_COMMA.fullmatch(plain)]
    if only_comma and only_point:
        raise complain(only_comma[0], f"has a decimal comma, but {only_point[0]!r} has a decimal point")
    if not (only_comma or only_point) and (unclear := next((cell for cell in cells if "," in cell), None)):
        raise complain(unclear, "could have a decimal comma or a thousands separator; write it with neither")
    marks = str.maketrans({".": "", ",": "."} if only_comma else {",": ""})
    values = {cell: float(plain.translate(marks)) for cell, plain in cells.items()}
    return np.array([[values[cell] for cell in column] for column in columns]).T
