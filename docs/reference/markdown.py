"""Pieces of Markdown that several reference pages need."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_DOCS = Path(__file__).parent.parent
_PAGE = re.compile(r"\bdocs/([\w-]+\.md)(#[\w-]+)?")
_HEADING = re.compile(r"^#+ (.+)", re.MULTILINE)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(_cell, line)) + " |" for line in lines)


def fenced(code: str, language: str) -> str:
    return f"```{language}\n{code}\n```"


def with_links(paragraph: str) -> str:
    """A docstring names a page as docs/page.md#heading. Here that becomes "the section" and a link."""
    return _PAGE.sub(_link, paragraph)


def _link(found: re.Match[str]) -> str:
    page, anchor = found.groups("")
    headings = _HEADING.findall((_DOCS / page).read_text("utf-8"))
    title = {anchor_of(heading): heading for heading in headings}[anchor] if anchor else headings[0]
    before = found.string[: found.start()].rstrip()
    article = "The" if before == "" or before.endswith(".") else "the"
    return f"{article} {'section' if anchor else 'page'} [{title}]({page}{anchor})"


def anchor_of(heading: str) -> str:
    """As GitHub and the site both make it."""
    return "#" + re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", r"\|")
