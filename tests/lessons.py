"""The worked solutions, and their exercises."""

import math
import runpy

import nbformat
import numpy as np
from helpers import ROOT

import labkit

release = runpy.run_path(str(ROOT / "notebooks/solutions/release.py"))
SOLUTIONS = release["SOLUTIONS"]


def answer_cells(notebooks):
    """The source of each, by its exercise's name."""
    cells = (cell for notebook in notebooks for cell in notebook.cells)
    marked = ((cell.metadata.get("nbgrader", {}), cell.source) for cell in cells)
    return {marks["grade_id"]: source for marks, source in marked if marks.get("solution")}


WORKED = answer_cells(nbformat.read(path, 4) for path in SOLUTIONS)


def grade(exercise, source, seed=0):
    """Grade the functions that this source defines, in their order."""
    names = {"__name__": "__main__", "labkit": labkit, "np": np, "math": math}
    exec(source, names)
    labkit.grade(exercise, *(each for each in names.values() if hasattr(each, "__code__")), seed=seed)


def edited(exercise, old, new):
    """The worked solution with one change. With no `old`, `new` replaces the answer."""
    source = WORKED[exercise]
    if old is None:
        return release["ANSWER"].sub(lambda _: "    " + new.replace("\n", "\n    "), source)
    assert old in source, f"{exercise} no longer has {old}"
    return source.replace(old, new)
