"""A run's figure, frame after frame.

Laying out ticks and text is most of what a figure costs. So limits move in coarse jumps, all that stays
put between them is kept as pixels, and a frame draws only its lines and bars on top.
"""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg

from labkit.plots.figure import RunFigure
from labkit.plots.timeline import Window
from labkit.record.record import Record

_FIRST_SECONDS = 16  # of a measured run's time axis, which would else double at each of its first frames
_LEAST_FILLED = 0.35  # of the throughput's axis, before it shrinks


class LiveFigure(RunFigure):
    def __init__(self, height: float):
        super().__init__(height=height)
        self.figure.set_dpi(self.figure.SHARP)
        self._canvas = FigureCanvasAgg(self.figure)
        self._going = False
        self._overlaid = 0  # how many runs the last frame had
        self._same_runs = False
        self._backdrop: Any = None
        self._backdrop_of: object = None

    def frame(self, records: Sequence[Record], during: Window | None, kind: str) -> bytes:
        """An image file of this `kind`: "png" or "jpeg"."""
        self._same_runs, self._overlaid = len(records) == self._overlaid, len(records)
        self._going = any(record.info.live for record in records)
        figure = self.draw(records, during)
        moving = [artist for artist in self._drawn if artist.axes] + self.timeline.moving
        fixed = [(axes.viewLim.bounds, axes.get_xlabel()) for axes in self._plots], self.timeline.layout()
        legends = [text.get_text() for legend in figure.legends for text in legend.texts]
        for artist in moving:
            artist.set_animated(True)
        if (fixed, legends) != self._backdrop_of:
            self._canvas.draw()
            self._backdrop, self._backdrop_of = self._canvas.copy_from_bbox(figure.bbox), (fixed, legends)
        self._canvas.restore_region(self._backdrop)
        for artist in moving:
            figure.draw_artist(artist)
        return figure.encoded(kind)

    def _fit_axes(self, clock: str) -> None:
        speed, loss, _ = self._plots
        fastest, (low, high) = speed.get_ylim()[1], loss.get_ylim()
        super()._fit_axes(clock)
        if not self._going:
            return
        if self._same_runs:  # a curve at the edge of a jump would flip its axis to and fro
            loss.set_ylim(min(low, loss.get_ylim()[0]), max(high, loss.get_ylim()[1]))
            if speed.get_ylim()[1] < fastest < speed.dataLim.y1 / _LEAST_FILLED:
                speed.set_ylim(0, fastest)
        if clock == "measured":
            for axes in self._plots:
                axes.set_xlim(0, max(axes.get_xlim()[1], _FIRST_SECONDS))

    def _rounded(self, limit: float, up: bool = True) -> float:
        if not self._going or limit <= 0:
            return limit
        return 2.0 ** math.ceil(math.log2(limit)) if up else 10.0 ** math.floor(math.log10(limit))
