"""Numbers as people write them in tables: 1,234.5 or 1.234,5 or 1 234,5."""

import re

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_WITH_POINT = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d*)?(?<![-+])(?<=[\d.])" + _EXPONENT)
_WITH_COMMA = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:\.\d{3})+|\d*)(?:,\d*)?(?<![-+])(?<=[\d,])" + _EXPONENT)
_THOUSANDS_GAP = re.compile(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?!\d))")


class BadNumber(ValueError):
    """A cell is no number, or is not clearly one. `problem` completes a sentence about it."""

    def __init__(self, cell: str, problem: str):
        super().__init__(cell, problem)
        self.cell = cell
        self.problem = problem


def is_number(cell: str) -> bool:
    """
    >>> is_number("1.234,5"), is_number("-3e2"), is_number("NaN")
    (True, True, False)
    """
    plain = _plain(cell)
    has_digit = any(map(str.isdigit, plain))
    return has_digit and bool(_WITH_POINT.fullmatch(plain) or _WITH_COMMA.fullmatch(plain))


def decimal_mark(cells: list[str], usual: str | None = None) -> str | None:
    """The one decimal mark of these numbers. Any with only one reading settles it; else it is `usual`.

    >>> decimal_mark(["1.200", "2,5"]), decimal_mark(["1.200", "2.5"]), decimal_mark(["1.200"])
    (',', '.', None)
    """
    plain = {cell: _plain(cell) for cell in cells}
    only_comma = [cell for cell in cells if not _WITH_POINT.fullmatch(plain[cell])]
    only_point = [cell for cell in cells if not _WITH_COMMA.fullmatch(plain[cell])]
    if only_comma and only_point:
        raise BadNumber(only_comma[0], f"has a decimal comma, but {only_point[0]!r} has a decimal point")
    if only_comma or only_point:
        return "," if only_comma else "."
    unclear = [cell for cell in cells if "," in cell]
    if unclear and usual is None:
        raise BadNumber(
            unclear[0], "could have a decimal comma or a thousands separator; write it with neither"
        )
    return usual


def value_of(cell: str, mark: str | None) -> float:
    """
    >>> value_of("1.200", ","), value_of("1.200", ".")
    (1200.0, 1.2)
    """
    if mark == ",":
        return float(_plain(cell).replace(".", "").replace(",", "."))
    return float(_plain(cell).replace(",", ""))


def _plain(cell: str) -> str:
    return _THOUSANDS_GAP.sub("", cell).replace("\N{MINUS SIGN}", "-")
