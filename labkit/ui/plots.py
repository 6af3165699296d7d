"""The dashboard's picture, and the controls that pause, scrub and zoom its timeline."""

import threading
from collections.abc import Mapping, Sequence

import ipywidgets as widgets

from labkit.plots.live import LiveFigure
from labkit.plots.window import Window, window
from labkit.record.record import Record

_HEIGHT = 3.7  # inches, so that it fits a small laptop's screen with the controls
_ZOOMS = {"1 step": 1, "3 steps": 3, "10 steps": 10, "30 steps": 30}


class Plots:
    """Any thread may call `show`."""

    def __init__(self) -> None:
        self.image = widgets.Image(format="png", layout={"width": "100%", "margin": "0"})
        self.image.add_class("labkit-plots")
        self._pause = widgets.ToggleButton(
            description="Pause", icon="pause", tooltip="Hold the timeline still", layout={"width": "84px"}
        )
        self._step = widgets.IntSlider(description="step", max=0, continuous_update=False)
        self._step.layout.flex = "1"
        self._zoom = widgets.Dropdown(options=_ZOOMS, value=3, description="show", layout={"width": "170px"})
        for widget in self._step, self._zoom:
            widget.style.description_width = "48px"
        self._step.add_class("labkit-step")
        self._zoom.add_class("labkit-zoom")
        self.bar = widgets.HBox([self._pause, self._step, self._zoom])

        self._records: Sequence[Record] = ()
        self._figure = LiveFigure(_HEIGHT)
        self._lock = threading.RLock()
        # A control calls back whoever moves it. This is the thread, if any, whose moves are not the user's.
        self._moving_controls: int | None = None
        self._step.observe(self._on_scrub, "value")
        self._pause.observe(self._on_change, "value")
        self._zoom.observe(self._on_change, "value")

    def show(self, records: Sequence[Record]) -> None:
        """Overlay the records' curves. The last record gets the timeline."""
        with self._lock:
            self._moving_controls = threading.get_ident()
            if _last(records) is not _last(self._records):
                self._pause.value = False
                self._figure = LiveFigure(_HEIGHT)
            self._records = records
            during = self._move_controls(_last(records))
            self._moving_controls = None

            # A JPEG is quicker to make, and good enough for a frame that is about to be replaced.
            moving = not self._pause.value and any(record.info.live for record in records)
            kind = "jpeg" if moving else "png"
            frame = self._figure.frame(records, during, kind)
            with self.image.hold_sync():
                self.image.format = kind
                self.image.value = frame

    def _move_controls(self, record: Record | None) -> Window | None:
        """Fit the controls to the record's steps, and return the time that the timeline is to show."""
        has_steps = record is not None and record.count("steps") > 0
        for widget in self.bar.children:
            widget.disabled = not has_steps
        if record is None or not has_steps:
            return None
        self._step.max = max(int(record.columns("steps")["step"].max()), self._step.min)
        last_step = self._step.value if self._pause.value else None
        during = window(record, self._zoom.value, last_step)
        if during:
            self._step.value = during.step
        return during

    def _moved_by_user(self) -> bool:
        return self._moving_controls != threading.get_ident()

    def _on_scrub(self, change: Mapping[str, int]) -> None:
        if self._moved_by_user():
            with self._lock:
                self._moving_controls = threading.get_ident()
                self._step.value = change["new"]  # a frame may have moved it while we waited for the lock
                self._pause.value = True
                self.show(self._records)

    def _on_change(self, _: object) -> None:
        if self._moved_by_user():
            self.show(self._records)


def _last(records: Sequence[Record]) -> Record | None:
    return records[-1] if records else None
