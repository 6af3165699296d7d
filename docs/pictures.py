"""Redraw the pictures in docs/pictures, by running the examples of the pages that show them.

    python3 env/run.py python docs/pictures.py [PAGE ...]

A page's examples run in order in an empty folder, as a notebook's cells would. A picture is the figure with
which the last example above it ends. What the examples print is shown, so that you can check the page's text.
"""

import ast
import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

DOCS = Path(__file__).resolve().parent
PART = re.compile(
    r"^```python\n(?P<example>.*?)^```|^!\[[^]]*]\((?P<picture>pictures/[\w-]+\.png)\)",
    re.MULTILINE | re.DOTALL,
)
DOTS_AN_INCH = 100
COLOURS = 128  # enough for a plot, and it makes the file much smaller


def redraw(page: Path) -> None:
    names: dict[str, Any] = {"__name__": "__main__"}
    shown = None
    for part in PART.finditer(page.read_text("utf-8")):
        if part["example"]:
            shown = run_cell(part["example"], names)
        elif isinstance(shown, Figure):
            save(shown, DOCS / part["picture"])
        else:
            sys.exit(f"{page.name}: the example above {part['picture']} does not end with a figure.")


def run_cell(source: str, names: dict[str, Any]) -> Any:
    """Return what a notebook would show: the value of the last statement, if that is an expression."""
    cell = ast.parse(source)
    last = cell.body.pop() if isinstance(cell.body[-1], ast.Expr) else None
    exec(compile(cell, "<example>", "exec"), names)
    return last and eval(compile(ast.Expression(last.value), "<example>", "eval"), names)


def save(figure: Figure, path: Path) -> None:
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=DOTS_AN_INCH)
    picture = Image.open(drawn).convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    path.parent.mkdir(exist_ok=True)
    picture.save(path, optimize=True)
    print(f"Drew {path.name}, {path.stat().st_size / 1000:.0f} kB")


if __name__ == "__main__":
    illustrated = [page for page in sorted(DOCS.glob("*.md")) if "](pictures/" in page.read_text("utf-8")]
    for page in [Path(name).resolve() for name in sys.argv[1:]] or illustrated:
        # Windows cannot delete a folder while the local cluster's workers are still in it.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
            redraw(page)
