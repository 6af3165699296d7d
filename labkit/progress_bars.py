"""Progress bars, in a terminal or in a cell."""

import sys
from typing import Any


def in_notebook() -> bool:
    if "ipykernel" not in sys.modules:  # then there is no need to import IPython, which is slow
        return False
    from IPython.core.getipython import get_ipython

    return hasattr(get_ipython(), "kernel")


def progress_bar(**options: Any) -> Any:
    """A tqdm bar. Where nobody is watching, as in a log file, it draws nothing."""
    from tqdm import tqdm

    if in_notebook():
        return tqdm(file=_LineInCell(), ascii=False, **options)
    return tqdm(disable=not sys.stderr.isatty(), **options)


class _LineInCell:
    """A file whose latest line shows as one output of the cell.

    tqdm has a widget for notebooks, but in a notebook that is opened again, each of those shows an error.
    """

    def __init__(self) -> None:
        from IPython.display import display

        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def write(self, text: str) -> None:
        if line := text.strip():
            self._output.update({"text/plain": line}, raw=True)

    def flush(self) -> None:
        """Each line was sent as it was written."""
