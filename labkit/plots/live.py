"""A run's figure, frame after frame.

Laying out ticks and text is most of what a figure costs. So limits move in coarse jumps, all that stays
put between them is kept as pixels, and a frame draws only its lines and bars on top.
"""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg

from labkit.plots.figure import RunFigure
from labkit.plots.window import Window
from labkit.record.record import Record

_FIRST_SECONDS = 16  # of a measured run's time axis, which would else double at each of its first frames
_LEAST_FILLED = 0.35  # of the throughput's axis, before it shrinks


class LiveFigure(RunFigure):
    def __init__(self, height: float):
        super().__init__(height=height)
        self.figure.set_dpi(self.figure.SHARP)
        self._canvas = FigureCanvasAgg(self.figure)
        self._run_count = 0
        self._same_runs = False  # as in the frame before
        self._background: Any = None  # the pixels of all that stays put
        self._background_layout: object = None  # what those pixels show

    def frame(self, records: Sequence[Record], during: Window | None, kind: str) -> bytes:
        """An image file of this `kind`: "png" or "jpeg"."""
        self._same_runs = len(records) == self._run_count
        self._run_count = len(records)
        self._any_live = any(record.info.live for record in records)
        figure = self.draw(records, during)

        moving = [artist for artist in self._drawn if artist.axes] + self.timeline.moving
        if self._memory:
            moving += self._memory.moving
        for artist in moving:
            artist.set_animated(True)  # which leaves it out of the background
        layout = self._layout()
        if layout != self._background_layout:
            self._canvas.draw()
            self._background = self._canvas.copy_from_bbox(figure.bbox)
            self._background_layout = layout
        self._canvas.restore_region(self._background)
        for artist in moving:
            figure.draw_artist(artist)
        return figure.encoded(kind)

    def _layout(self) -> object:
        """A value that changes whenever the background has to."""
        plots = [(axes.viewLim.bounds, axes.get_xlabel(), axes.get_yscale()) for axes in self._all_plots]
        legends = [text.get_text() for legend in self.figure.legends for text in legend.texts]
        memory = self._memory and self._memory.layout()
        return plots, legends, self._judged_by_loss, self._metrics.layout(), self.timeline.layout(), memory

    def _shows_memory(self, record: Record) -> bool:
        """It costs time in every frame, and says little unless the model is cut."""
        return record.info.is_cut and super()._shows_memory(record)

    def _fit_time(self, clock: str) -> None:
        super()._fit_time(clock)
        if self._any_live and clock == "measured":
            for axes in self._all_plots:
                _, end = axes.get_xlim()
                axes.set_xlim(0, max(end, _FIRST_SECONDS))

    # While a run goes, these axes are slow to shrink. A curve at the edge of a jump would otherwise
    # flip its axis to and fro.

    def _fit_throughput(self) -> None:
        axes = self._plots.throughput
        _, old_top = axes.get_ylim()
        super()._fit_throughput()
        _, new_top = axes.get_ylim()
        filled_enough = old_top < axes.dataLim.y1 / _LEAST_FILLED
        if self._any_live and self._same_runs and new_top < old_top and filled_enough:
            axes.set_ylim(0, old_top)

    def _fit_log_axis(self, axes: Axes) -> None:
        old_bottom, old_top = axes.get_ylim()
        super()._fit_log_axis(axes)
        new_bottom, new_top = axes.get_ylim()
        if self._any_live and self._same_runs:
            axes.set_ylim(min(old_bottom, new_bottom), max(old_top, new_top))

    def _rounded(self, limit: float, up: bool = True) -> float:
        """Up to a power of two, or down to a power of ten."""
        if not self._any_live or limit <= 0:
            return limit
        if up:
            return 2.0 ** math.ceil(math.log2(limit))
        return 10.0 ** math.floor(math.log10(limit))
