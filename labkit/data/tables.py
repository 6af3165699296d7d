"""From a table to samples. What the reader guesses or changes, it says; what is unclear, it refuses."""

import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from labkit.data.columns import Table
from labkit.data.encoding import Encoding, Pairs, decimal_mark_of, encode, learn
from labkit.data.frames import is_frame, table_of_frame, table_of_rows
from labkit.data.headers import table_in
from labkit.data.labels import check_labels, find_labels, number_labels, text_labels
from labkit.data.matching import match
from labkit.data.samples import Samples
from labkit.device import Array
from labkit.errors import DataError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".data")


def read_table(file: Path, label: str | int | None, like: dict[str, Any] | None = None) -> Samples:
    """The samples in a file. `like` is the training table's encoding, which then replaces `label`."""
    if like is None:
        return _training_samples(table_in(file, label), label)
    encoding = Encoding.from_json(like)
    return _validation_samples(_table_like(file, encoding), encoding)


def read_frame(frame: Any, label: str | int | None, like: dict[str, Any] | None = None) -> Samples:
    """As `read_table`, for a pandas DataFrame. Its index is not a feature."""
    if like is None:
        return _training_samples(table_of_frame(frame), label)
    return _validation_samples(table_of_frame(frame), Encoding.from_json(like))


def features_of(table: Any, encoding: dict[str, Any]) -> Array:
    """New samples as (samples, features), encoded as the training table was, and not yet scaled.

    `table` is a path, a DataFrame, a list of dicts, or rows that have every column but the labels.
    What would be a note in training is a warning here.
    """
    trained = Encoding.from_json(encoding)
    if isinstance(table, str | os.PathLike):
        found, labels = _table_like(Path(table).expanduser(), trained), None
    elif is_frame(table):
        found, labels = table_of_frame(table), None
    else:
        found, labels = table_of_rows(table), False
    pairs, match_notes = match(found, trained, labels)
    features = [(rule, column) for rule, column in pairs if rule.is_feature]
    x, cell_notes = encode(found, features, decimal_mark_of(found, features, trained.decimal_mark))
    for note in found.notes + match_notes + cell_notes:
        warnings.warn(f"{found.source}: {note}", stacklevel=2)
    return x


def _table_like(file: Path, encoding: Encoding) -> Table:
    """What the training table held tells a header from a sample, even in a file of one row."""
    names = [rule.name for rule in encoding.columns if rule.is_feature and encoding.has_header]
    categories = {category for rule in encoding.columns for category in rule.categories}
    return table_in(file, names=names, categories=categories)


def _training_samples(table: Table, label: str | int | None) -> Samples:
    table = replace(table, columns=table.without_margins())
    if len(table.columns) < 2:
        raise DataError(f"{table.source} has no table: it needs columns of features and one of labels.")
    if len(table) < 2:
        raise DataError(f"{table.source} has only one sample.")
    label_position, label_notes = find_labels(table, label)
    check_labels(table, table.columns[label_position])
    encoding, column_notes = learn(table, label_position)
    pairs = list(zip(encoding.columns, table.columns, strict=True))
    return _samples(table, pairs, encoding.decimal_mark, encoding, label_notes + column_notes)


def _validation_samples(table: Table, encoding: Encoding) -> Samples:
    pairs, notes = match(table, encoding, labels=True)
    [labels] = [column for rule, column in pairs if rule.kind == "label"]
    check_labels(table, labels)
    return _samples(table, pairs, decimal_mark_of(table, pairs, encoding.decimal_mark), encoding, notes)


def _samples(table: Table, pairs: Pairs, mark: str | None, encoding: Encoding, notes: list[str]) -> Samples:
    x, cell_notes = encode(table, pairs, mark)
    [(rule, labels)] = [(rule, column) for rule, column in pairs if rule.kind == "label"]
    y: Array
    label_notes: list[str] = []
    if rule.is_numeric:
        y = number_labels(table, labels, mark)
    else:
        y, label_notes = text_labels(table, labels, rule.categories)
    notes = table.notes + notes + cell_notes + label_notes
    return replace(Samples.checked(table.source, x, y), encoding=encoding.to_json(), notes=notes)
