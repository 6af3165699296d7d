"""Which column of a table has the labels, and what they are."""

import unicodedata
from collections import Counter
from itertools import islice

import numpy as np

from labkit.data.columns import Column, Table, is_missing
from labkit.data.notes import listed, note, short
from labkit.data.numerals import is_number, value_of
from labkit.device import Array
from labkit.errors import DataError, did_you_mean

LABEL_NAMES = ("label", "class", "target", "y")
_SAMPLE_CELLS = 50  # of a column, to tell whether it holds words
_FEW_CLASSES = 20


def find_labels(table: Table, label: str | int | None) -> tuple[int, list[str]]:
    """The position of the column of labels, and a note if that is a guess."""
    count = len(table.columns)
    if isinstance(label, int):
        if not -count <= label < count:
            raise DataError(f"{table.source} has {count} columns, so label={label} is not one of them.")
        return label % count, []
    if label is not None and table.has_header:
        return _position_of(table, label), []
    called = [at for at, column in enumerate(table.columns) if column.name.casefold() in LABEL_NAMES]
    if len(called) > 1:
        called = [at for at in called if table.columns[at].name.casefold() != "y"]  # it is a coordinate
    if len(called) == 1:
        return called[0], []
    for at in called:
        _check_not_empty(table, table.columns[at])
    position, reason = _guess(table, label)
    name = short(table.columns[position].name)
    if not table.has_header:
        name += f" (label={position})"
    return position, [f"Column {name} is taken as the labels, as {reason}. To choose another, give label=."]


def _position_of(table: Table, label: str) -> int:
    names = [column.name.casefold() for column in table.columns]
    wanted = label.strip().casefold()
    if names.count(wanted) != 1:
        hint = did_you_mean(label, [column.name for column in table.columns])
        raise DataError(f"{table.source} needs exactly one column {label!r}.{hint}")
    return names.index(wanted)


def _guess(table: Table, label: str | None) -> tuple[int, str]:
    """The one column that looks like labels, and why it does."""
    columns = table.columns
    of_words = [at for at, column in enumerate(columns) if _holds_words(column)]
    if len(of_words) == 1 and not columns[of_words[0]].seldom_repeats:
        return of_words[0], "it is the only column of text"
    # With no header to look a name up in, only a column of words is plainly the one that was meant.
    if label is not None:
        raise DataError(
            f"{table.source} has no header to find {label!r} in; give label= its position, from 0."
        )
    ends = sorted({0, len(columns) - 1})
    for at in ends:
        _check_not_empty(table, columns[at])
    holds_classes = _holds_few_classes if of_words else _holds_class_numbers
    of_classes = [at for at in ends if holds_classes(columns[at])]
    if len(of_classes) == 1:
        return of_classes[0], "it is the only outer column that looks like classes"
    names = f" The columns are {listed([short(column.name) for column in columns])}."
    raise DataError(
        f"{table.source}: it is not clear which column has the labels; "
        f"give label= its name, or its position from 0.{names if table.has_header else ''}"
    )


def _holds_words(column: Column) -> bool:
    start = islice((cell for cell in column.cells if not is_missing(cell)), _SAMPLE_CELLS)
    return not column.is_empty and not any(map(is_number, start))


def _holds_class_numbers(column: Column) -> bool:
    return all(map(str.isdecimal, column.cells)) and len(column.values) > 1


def _holds_few_classes(column: Column) -> bool:
    is_complete = column.values.total() == len(column.cells)
    is_few = 1 < len(column.values) <= min(_FEW_CLASSES, len(column.cells) / 2)
    return is_complete and is_few and (_holds_words(column) or _holds_class_numbers(column))


def _check_not_empty(table: Table, column: Column) -> None:
    if column.is_empty:
        raise DataError(
            f"{table.source}: column {column.name} is empty, so it has no labels. "
            "Fill it in, or give label= another column."
        )


def check_labels(table: Table, column: Column) -> None:
    """Refuse a sample with no label, which cannot be filled in as a feature can."""
    _check_not_empty(table, column)
    are_numbers = column.numbers == column.values
    for cell in dict.fromkeys(column.cells):
        if not cell or (are_numbers and is_missing(cell)):  # among words, NA may be North America
            raise DataError(
                f"{table.source}, {table.place(column, cell)}: column {column.name} has no label."
            )


def number_labels(table: Table, column: Column, mark: str | None) -> Array:
    for cell in dict.fromkeys(column.cells):
        if cell not in column.numbers:
            raise table.bad_cell(column, cell, "is not a number, as the training table's labels are")
    values = {cell: value_of(cell, mark) for cell in column.numbers}
    y = np.array([values[cell] for cell in column.cells])
    return y.astype("int64") if (y == np.round(y)).all() else y


def text_labels(table: Table, column: Column, classes: list[str]) -> tuple[list[str], list[str]]:
    """The labels, spelled as `classes` spells them, and notes."""
    distinct = list(dict.fromkeys(column.cells))
    _check_spellings(table, distinct)
    known = {_plain_spelling(each): each for each in classes}
    spelled = {cell: known.get(_plain_spelling(cell), cell) for cell in distinct}
    respelled = [f"{short(cell)!r} as {short(each)!r}" for cell, each in spelled.items() if cell != each]
    unseen = [repr(short(cell)) for cell in distinct if _plain_spelling(cell) not in known]
    odd = [cell for cell in distinct if is_missing(cell)]
    if column.is_meant_as_numbers:
        odd += column.words
    notes = [
        *note("Labels are read as the training table spells them", respelled),
        *note("The training table lacks these labels", unseen),
        *note("These labels may be mistakes, but are kept as classes", [repr(short(cell)) for cell in odd]),
    ]
    return [spelled[cell] for cell in column.cells], notes


def _plain_spelling(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


def _check_spellings(table: Table, labels: list[str]) -> None:
    """Refuse "Yes" beside "yes", which would silently become two classes."""
    spellings = Counter(map(_plain_spelling, labels))
    alike = sorted(repr(label) for label in labels if spellings[_plain_spelling(label)] > 1)
    if alike:
        raise DataError(
            f"{table.source}: the labels {listed(alike)} differ only in case or form; "
            "spell each class one way."
        )
