"""Rewrite the parts of the manual that follow from the code.

    python3 env/run.py python docs/refresh.py

Such a part lies between `<!-- generated: KIND ARGUMENTS -->` and `<!-- end -->`. The kind picks one of
`GENERATORS`, which is called with the arguments. Arguments that hold a space are put in double quotes.
"""

import re
import shlex
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))  # the tests run this file from elsewhere

from reference.api import api
from reference.commands import commands, flags
from reference.settings import arguments, settings

from labkit.record.markdown import tables_as_markdown

PAGES = sorted(Path(__file__).parent.glob("*.md"))
BLOCK = re.compile(r"(<!-- generated: ([^>]+) -->\n).*?(<!-- end -->)", re.DOTALL)
GENERATORS = {
    "api": api,
    "arguments": arguments,
    "commands": commands,
    "flags": flags,
    "settings": settings,
    "tables": tables_as_markdown,
}


def refreshed(text: str) -> str:
    return BLOCK.sub(_filled, text)


def _filled(block: re.Match[str]) -> str:
    opening, request, closing = block.groups()
    kind, *given = shlex.split(request)
    return f"{opening}\n{GENERATORS[kind](*given).strip()}\n\n{closing}"


if __name__ == "__main__":
    for page in PAGES:
        text = page.read_text("utf-8")
        if (fresh := refreshed(text)) != text:
            page.write_text(fresh, "utf-8", newline="\n")
