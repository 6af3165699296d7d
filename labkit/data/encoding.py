"""How a table's cells become features: decided from the training table, and then applied to any table.

A column of numbers is one feature. A column of text is one feature for each of its values, which is 1 in the
rows that have that value and 0 in the others ("one-hot").
"""

import re
import unicodedata
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from labkit.data.columns import Column, Table, is_missing
from labkit.data.memory import check_room
from labkit.data.notes import note, short
from labkit.data.numerals import BadNumber, decimal_mark, value_of
from labkit.device import Array
from labkit.errors import DataError, counted

MOST_CATEGORIES = 100
_GAP = ""  # the category of missing cells
_LARGEST = float(np.finfo("float32").max)
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z]I[dD]")


@dataclass
class Rule:
    """What becomes of one column."""

    name: str
    kind: Literal["number", "text", "label", "unused"]
    fill: float = 0.0  # for a missing number
    categories: list[str] = field(default_factory=list)  # of text, or the classes if labels are text

    @property
    def is_feature(self) -> bool:
        return self.kind in ("number", "text")

    @property
    def is_numeric(self) -> bool:
        return self.kind == "number" or (self.kind == "label" and not self.categories)

    @property
    def width(self) -> int:
        return len(self.categories) if self.kind == "text" else 1


@dataclass
class Encoding:
    columns: list[Rule]  # in the training table's order
    has_header: bool
    decimal_mark: str | None

    def is_one_hot(self) -> list[bool]:
        """For each feature."""
        return [rule.kind == "text" for rule in self.columns if rule.is_feature for _ in range(rule.width)]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Encoding":
        return cls([Rule(**rule) for rule in data["columns"]], data["has_header"], data["decimal_mark"])


Pairs = list[tuple[Rule, Column]]


def learn(table: Table, label_position: int) -> tuple[Encoding, list[str]]:
    """The encoding that suits a training table, and notes on it."""
    pairs = [
        (_label_rule(column) if at == label_position else _feature_rule(column), column)
        for at, column in enumerate(table.columns)
    ]
    notes = _notes_on(pairs)
    if not any(rule.is_feature for rule, _ in pairs):
        raise DataError(" ".join([f"{table.source} has only labels, and no features.", *notes]))
    mark = decimal_mark_of(table, pairs, usual=None)
    for rule, column in pairs:
        if rule.kind == "number":
            rule.fill = float(np.nanmedian(_numbers(table, column, mark)))
    return Encoding([rule for rule, _ in pairs], table.has_header, mark), notes


def _label_rule(column: Column) -> Rule:
    are_numbers = column.numbers.total() == len(column.cells)
    return Rule(column.name, "label", categories=[] if are_numbers else sorted(set(column.cells)))


def _feature_rule(column: Column) -> Rule:
    if column.is_meant_as_numbers:
        return Rule(column.name, "number")
    if column.is_empty or column.seldom_repeats or len(column.values) > MOST_CATEGORIES:
        return Rule(column.name, "unused")
    categories = set(map(_category_of, set(column.cells)))
    return Rule(column.name, "text", categories=sorted(categories))


def _category_of(cell: str) -> str:
    """Cells that look the same are the same, whatever kind of space or of accent they are written with."""
    return _GAP if is_missing(cell) else unicodedata.normalize("NFC", " ".join(cell.split()))


def _notes_on(pairs: Pairs) -> list[str]:
    encoded, alike, empty, varied, ids = [], [], [], [], []
    for rule, column in pairs:
        name = short(rule.name)
        if rule.kind == "text":
            encoded.append(f"{name} ({counted(rule.width, 'value')})")
            if len({category.casefold() for category in rule.categories}) < rule.width:
                alike.append(name)
        elif rule.kind == "unused" and column.is_empty:
            empty.append(name)
        elif rule.kind == "unused":
            varied.append(f"{name} ({len(column.values)} values)")
        elif rule.kind == "number" and _ID_NAME.fullmatch(rule.name) and column.seldom_repeats:
            ids.append(name)
    return [
        *note("Text becomes one feature for each of its values (one-hot)", encoded),
        *note("Values that differ only in case are kept apart in", alike),
        *note("Left out, as text with too many different values to learn from", varied),
        *note("Left out, as empty", empty),
        *note("Kept as numbers, though the name suggests an id that is better removed", ids),
    ]


def decimal_mark_of(table: Table, pairs: Pairs, usual: str | None) -> str | None:
    """One decimal mark serves all the table's columns of numbers."""
    columns = [column for rule, column in pairs if rule.is_numeric]
    try:
        return decimal_mark(list(dict.fromkeys(cell for each in columns for cell in each.numbers)), usual)
    except BadNumber as bad:
        column = next(column for column in columns if bad.cell in column.numbers)
        raise table.bad_cell(column, bad.cell, bad.problem) from None


def encode(table: Table, pairs: Pairs, mark: str | None) -> tuple[Array, list[str]]:
    """The features, as (samples, features), and notes on the cells that were missing or new."""
    features = [(rule, column) for rule, column in pairs if rule.is_feature]
    width = sum(rule.width for rule, _ in features)
    check_room(table.source, len(table) * width * np.dtype("float32").itemsize)
    blocks, filled, gaps, unseen = [], [], [], []
    for rule, column in features:
        name = short(rule.name)
        if rule.kind == "number":
            values = _numbers(table, column, mark)
            missing = np.isnan(values)
            blocks.append(np.where(missing, rule.fill, values)[:, None])
            if missing.any():
                filled.append(f"{name} ({counted(missing.sum(), 'cell')} with {rule.fill:g})")
        else:
            block = _one_hot(column, rule.categories)
            blocks.append(block)
            unknown = [column.cells[row] for row in np.flatnonzero(~block.any(axis=1))]
            if unknown:
                unseen.append(f"{name} ({counted(len(unknown), 'cell')}, such as {short(unknown[0])!r})")
            if _GAP in rule.categories and (count := len(table) - column.values.total()):
                gaps.append(f"{name} ({counted(count, 'cell')})")
    notes = [
        *note("Missing numbers are filled with the training table's median", filled),
        *note("Missing text counts as a value of its own", gaps),
        *note("Values that the training table lacks are 0 in all their column's features", unseen),
    ]
    return np.concatenate(blocks, axis=1, dtype="float32"), notes


def _numbers(table: Table, column: Column, mark: str | None) -> Array:
    """The column's values, with NaN where one is missing."""
    if column.words:
        first_word = next(iter(column.words))
        raise table.bad_cell(column, first_word, "is not a number; correct it, or leave the cell empty")
    values = {cell: value_of(cell, mark) for cell in column.numbers}
    for cell, value in values.items():
        if abs(value) > _LARGEST:
            raise table.bad_cell(column, cell, "is too large for a float32")
    return np.array([values.get(cell, np.nan) for cell in column.cells])


def _one_hot(column: Column, categories: list[str]) -> Array:
    positions = {cell: _position_among(categories, _category_of(cell)) for cell in set(column.cells)}
    chosen = np.array([positions[cell] for cell in column.cells])
    return chosen[:, None] == np.arange(len(categories))  # (samples, categories)


def _position_among(categories: list[str], cell: str) -> int:
    """The cell's position, or -1. Case counts only if it has to: a spreadsheet saves True as TRUE."""
    if cell in categories:
        return categories.index(cell)
    alike = [at for at, category in enumerate(categories) if category.casefold() == cell.casefold()]
    return alike[0] if len(alike) == 1 else -1
