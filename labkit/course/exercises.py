"""Tests in a notebook that wait for the student's answer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from labkit.errors import RunError


@contextmanager
def exercise() -> Iterator[None]:
    """Put the tests of an exercise of your own inside `with labkit.exercise():`.

    If they pass, it prints "Right.", and if they fail, the error is raised as usual. While the answer still
    raises `NotImplementedError`, it only writes a reminder to stderr, so that the notebook can go on.
    nbgrader gives no marks to a cell that writes there, so whatever the tests write goes to stdout.
    """
    try:
        with redirect_stderr(sys.stdout):  # or a mere warning would cost a right answer its marks
            yield
    except (NotImplementedError, RunError, AssertionError) as error:
        if not _is_unanswered(error):
            raise
        print("Not answered yet: fill in the cell above, run it, and run this one again.", file=sys.stderr)
    else:
        print("Right.")


def _is_unanswered(error: Exception) -> bool:
    """A rank or a checker wraps the student's error in another, of which only the text tells."""
    return "NotImplementedError" in f"{type(error).__name__} {error}"
