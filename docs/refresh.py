"""Rewrite the tables of the manual that follow from the code.

python3 env/run.py python docs/refresh.py
"""

import re
from itertools import groupby
from pathlib import Path

from labkit.config.catalog import SETTINGS
from labkit.record.markdown import tables_as_markdown
from labkit.runs.choices import choices_of

PAGES = sorted(Path(__file__).parent.glob("*.md"))
BLOCK = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def settings() -> str:
    sections = []
    for title, group in groupby(SETTINGS.values(), key=lambda setting: setting.group):
        lines = [f"## {title}", "", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        for setting in group:
            meaning = setting.about.meaning
            if choices := choices_of(setting.name):
                meaning += ". Choices: " + ", ".join(f'`"{choice}"`' for choice in choices)
            lines.append(f"| `{setting.name}` | {setting.default_in_words} | {meaning} |")
        sections.append("\n".join(lines))
    return "\n\n".join(sections)


TABLES = {"settings": settings, "tables": tables_as_markdown}


def refreshed(text: str) -> str:
    return BLOCK.sub(lambda block: f"{block[1]}\n{TABLES[block[2]]().strip()}\n\n{block[3]}", text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(refreshed(page.read_text("utf-8")), "utf-8", newline="\n")
