"""How a dashboard lives in a notebook: what stays of it in the saved file, and when it is cleared away."""

import secrets
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython.core.getipython import get_ipython
from IPython.display import Image, display, update_display

_HIDE_SNAPSHOT = "<style>.jp-OutputArea-child:has(.labkit) + .jp-OutputArea-child { display: none }</style>"
_closers: dict[str, tuple[str, list[Callable[[], None]]]] = {}  # by cell: an execution, and what it made


class Snapshot:
    """A reopened notebook shows no widgets, so a plain picture follows them, hidden while they live."""

    def __init__(self) -> None:
        self.hider = widgets.HTML(_HIDE_SNAPSHOT, layout={"display": "none"})
        self._id = ""

    def show(self, picture: bytes) -> None:
        self._id = self._id or secrets.token_hex(8)
        display(Image(bytes(picture), width=1100), display_id=self._id)

    def update(self, picture: bytes) -> None:
        if self._id:
            update_display(Image(bytes(picture), width=1100), display_id=self._id)


def when_cell_runs_again(close: Callable[[], None]) -> None:
    """Call `close` when this cell next makes a dashboard, and now call those of its last execution."""
    request = getattr(get_ipython(), "parent_header", None) or {}
    if cell := request.get("metadata", {}).get("cellId"):
        execution, closers = _closers.get(cell, ("", []))
        while closers and execution != request["header"]["msg_id"]:
            closers.pop()()
        _closers[cell] = request["header"]["msg_id"], [*closers, close]


def close_all(widget: Any) -> None:
    """ipywidgets keeps every widget, and each one's layout and style, until it is closed."""
    for part in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if part is not None:
            close_all(part)
    widget.close()
