"""Which of a new table's columns is which of the training table's."""

from labkit.data.columns import Table
from labkit.data.encoding import Encoding, Pairs, Rule
from labkit.data.notes import listed, note, short
from labkit.errors import DataError, counted


def match(table: Table, encoding: Encoding, labels: bool | None) -> tuple[Pairs, list[str]]:
    """Each rule with its column, and notes. `labels` is whether the table has them; None if it may."""
    if table.has_header and encoding.has_header:
        return _by_name(table, encoding.columns, needs_labels=bool(labels))
    return _by_position(table, encoding.columns, labels), []


def _by_name(table: Table, rules: list[Rule], needs_labels: bool) -> tuple[Pairs, list[str]]:
    spare = table.without_margins()
    pairs, lacking, notes = [], [], []
    for rule in rules:
        names = [column.name.casefold() for column in spare]
        if rule.name.casefold() in names:
            pairs.append((rule, spare.pop(names.index(rule.name.casefold()))))
        elif rule.is_feature or (rule.kind == "label" and needs_labels):
            lacking.append(rule)
    if [rule.kind for rule in lacking] == ["label"] and len(spare) == 1:
        notes.append(f"Column {short(spare[0].name)} is taken as the labels, as it is the only one left.")
        pairs.append((lacking.pop(), spare.pop()))
    if lacking:
        present = listed([short(column.name) for column in table.columns])
        raise DataError(
            f"{table.source} has the columns {present}, but not the training table's {_names(lacking)}."
        )
    extra = [short(column.name) for column in spare]
    return pairs, notes + note("Left out, as the training table has no such column", extra)


def _by_position(table: Table, rules: list[Rule], labels: bool | None) -> Pairs:
    without_labels = [rule for rule in rules if rule.kind != "label"]
    layouts = []
    if labels is not False:
        layouts.append(rules)
    if labels is not True:
        layouts.append(without_labels)
    # Blank columns at the edges may be missing cells, or else what a spreadsheet left.
    for columns in table.columns, table.without_margins():
        for layout in layouts:
            if len(layout) == len(columns):
                return list(zip(layout, columns, strict=True))
    raise DataError(
        f"{table.source} has {counted(len(table.columns), 'column')}, but needs {len(layouts[-1])}, "
        f"in the training table's order: {_names(layouts[-1])}."
    )


def _names(rules: list[Rule]) -> str:
    return listed([short(rule.name) for rule in rules])
