"""The dashboard's picture, and the controls that pause, scrub and zoom its timeline."""

import threading
from collections.abc import Mapping, Sequence

import ipywidgets as widgets
import numpy as np

from labkit.plots.live import LiveFigure
from labkit.plots.timeline import window
from labkit.record.record import Record

_HEIGHT = 3.7  # inches, so that it fits a small laptop's screen with the controls
_ZOOMS = {"1 step": 1, "3 steps": 3, "10 steps": 10, "30 steps": 30}


class Plots:
    """Any thread may call `show`."""

    def __init__(self) -> None:
        self.image = widgets.Image(format="png", layout={"width": "100%", "margin": "0"})
        self.image.add_class("labkit-plots")
        self._pause = widgets.ToggleButton(
            description="Pause", icon="pause", tooltip="Hold the timeline still"
        )
        self._step = widgets.IntSlider(description="step", max=0, continuous_update=False)
        self._zoom = widgets.Dropdown(options=_ZOOMS, value=3, description="show")
        self._pause.layout.width, self._zoom.layout.width, self._step.layout.flex = "84px", "170px", "1"
        for name, widget in ("step", self._step), ("zoom", self._zoom):
            widget.style.description_width = "48px"
            widget.add_class(f"labkit-{name}")
        self.bar = widgets.HBox([self._pause, self._step, self._zoom])
        self._records: Sequence[Record] = ()
        self._figure = LiveFigure(_HEIGHT)
        self._lock = threading.RLock()
        self._following: int | None = None  # the thread that is moving the controls itself
        self._step.observe(self._scrub, "value")
        for widget in self._pause, self._zoom:
            widget.observe(self._redraw, "value")

    def show(self, records: Sequence[Record]) -> None:
        """The last record gets the timeline."""
        with self._lock:
            self._following = threading.get_ident()
            if [*records[-1:]] != [*self._records[-1:]]:
                self._pause.value, self._figure = False, LiveFigure(_HEIGHT)
            self._records = records
            steps = records[-1].columns("steps")["step"] if records else ()
            for widget in self.bar.children:
                widget.disabled = not len(steps)
            during = None
            if len(steps):
                self._step.max = max(int(np.max(steps)), self._step.min)
                if found := window(
                    records[-1], self._zoom.value, self._step.value if self._pause.value else None
                ):
                    during = found
                    self._step.value = found.step
            self._following = None
            fleeting = not self._pause.value and any(record.info.live for record in records)
            kind = "jpeg" if fleeting else "png"
            frame = self._figure.frame(records, during, kind)
            with self.image.hold_sync():
                self.image.format, self.image.value = kind, frame

    def _scrub(self, change: Mapping[str, int]) -> None:
        if self._following != threading.get_ident():
            with self._lock:
                self._following = threading.get_ident()
                self._step.value, self._pause.value = change["new"], True  # a frame may have moved it
                self.show(self._records)

    def _redraw(self, _: object) -> None:
        if self._following != threading.get_ident():
            self.show(self._records)
