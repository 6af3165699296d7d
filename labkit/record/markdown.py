"""The reference to the tables in docs/formats.md."""

from labkit.record.tables import TABLES


def tables_as_markdown() -> str:
    """A section for each table, with a line for each column."""
    lines = []
    for name, table in TABLES.items():
        meaning = " ".join(table.meaning.split())
        order = ", ".join(f"`{column}`" for column in table.sorted_by)
        lines += [f"### `{name}`", "", f"{meaning} Sorted by {order}.", ""]
        lines += ["| Column | Type | Meaning |", "| --- | --- | --- |"]
        for column_name, column in table.columns.items():
            lines.append(f"| `{column_name}` | {column.dtype} | {column.meaning} |")
        lines.append("")
    return "\n".join(lines).strip()
