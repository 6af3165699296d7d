"""A table as columns of text, wherever it came from, and what each column holds."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from labkit.data.numerals import is_number
from labkit.errors import DataError

_MISSING = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?"}
_MISSING_AMONG_NUMBERS = {"none", "missing", ".", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
_UNITS = "$€£¥% \N{NO-BREAK SPACE}"
_NEARLY_ALL = 0.9
_FEW_WORDS = 3
_FEW_VALUES = 10


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_word(cell: str) -> bool:
    """Whether a cell is neither a number nor a way to say that a number is missing.

    >>> is_word("red"), is_word("1,5"), is_word("N/A"), is_word("-")
    (True, False, False, False)
    """
    return not (is_number(cell) or is_missing(cell) or cell.casefold() in _MISSING_AMONG_NUMBERS)


@dataclass
class Column:
    name: str  # if it has none, its position from 1
    cells: tuple[str, ...]
    is_named: bool = True

    @cached_property
    def values(self) -> Counter[str]:
        """How often each cell occurs, but for the missing ones."""
        return Counter({cell: count for cell, count in Counter(self.cells).items() if not is_missing(cell)})

    @cached_property
    def numbers(self) -> Counter[str]:
        return Counter({cell: count for cell, count in self.values.items() if is_number(cell)})

    @cached_property
    def words(self) -> Counter[str]:
        others = self.values - self.numbers
        return Counter({cell: count for cell, count in others.items() if is_word(cell)})

    @property
    def is_empty(self) -> bool:
        return not self.values

    @property
    def seldom_repeats(self) -> bool:
        """As names, ids and free text do."""
        return len(self.values) > max(_FEW_VALUES, self.values.total() / 2)

    @property
    def is_meant_as_numbers(self) -> bool:
        """Whether any words in it are mistakes, and not categories."""
        if not self.words:
            return bool(self.numbers)
        numbers, words = self.numbers.total(), self.words.total()
        with_units = sum(count for word, count in self.words.items() if is_number(word.strip(_UNITS)))
        if numbers + with_units >= _NEARLY_ALL * (numbers + words):
            return True
        if numbers < words or len(self.words) > _FEW_WORDS:
            return False
        is_scale = len(self.numbers) <= _FEW_VALUES and min(self.words.values()) > 1  # as 2, 4, "more"
        return not is_scale


@dataclass
class Table:
    source: str
    columns: list[Column]
    has_header: bool
    lines: list[int] | None = None  # each sample's line, if it is from a file
    notes: list[str] = field(default_factory=list)  # what was guessed to find the table

    def __len__(self) -> int:
        return len(self.columns[0].cells)

    def place(self, column: Column, cell: str) -> str:
        """Where the column first has this cell."""
        row = column.cells.index(cell)
        return f"line {self.lines[row]}" if self.lines else f"row {row}"

    def bad_cell(self, column: Column, cell: str, problem: str) -> DataError:
        place = self.place(column, cell)
        return DataError(f"{self.source}, {place}, column {column.name}: {cell!r} {problem}.")

    def without_margins(self) -> list[Column]:
        """The columns, less the blank ones that spreadsheets leave. With no header, only the outer ones."""
        used = [at for at, column in enumerate(self.columns) if column.is_named or any(column.cells)]
        if self.has_header or not used:
            return [self.columns[at] for at in used]
        return self.columns[used[0] : used[-1] + 1]
