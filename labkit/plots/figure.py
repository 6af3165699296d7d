"""The figure of a run: three curves above a timeline. Its artists persist, so that redrawing is cheap."""

import base64
import io
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from matplotlib.artist import Artist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import (
    EngFormatter,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
    PercentFormatter,
)
from PIL import Image

from labkit.errors import counted
from labkit.plots.curves import Curves, curves
from labkit.plots.style import RUNS, change_label, literal, remark, tidy
from labkit.plots.timeline import Timeline, Window
from labkit.record.record import Record, RunInfo

_MOST_MARKS = 12


class Picture(Figure):
    """A figure that a notebook shows by itself, with no pyplot and no backend chosen."""

    SHARP = 200  # dots an inch; it is shown at half that, so that it stays sharp on a dense screen

    @property
    def shown_width(self) -> int:
        """In a page's pixels."""
        return round(self.get_figwidth() * self.SHARP / 2)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": self.shown_width}

    def html(self) -> str:
        """An image that needs no file beside it."""
        from labkit.plots.pages import render

        return render("picture.html", picture=self)

    def base64(self) -> str:
        """The PNG file as text, to put inside a page."""
        return base64.b64encode(self.png()).decode()

    def png(self) -> bytes:
        dpi, self.dpi = self.dpi, self.SHARP
        try:
            FigureCanvasAgg(self).draw()
            return self.encoded()
        finally:
            self.dpi = dpi

    def encoded(self, kind: str = "png") -> bytes:
        """What is on the canvas now. A "jpeg" is not exact, but takes a quarter of the time."""
        canvas: Any = self.canvas
        pixels, file = Image.frombuffer("RGBX", canvas.get_width_height(), canvas.buffer_rgba()), io.BytesIO()
        if kind == "jpeg":
            pixels.save(file, kind, quality=90, subsampling=0)  # thin bars keep their colours
        else:
            pixels.convert("RGB").save(file, kind, compress_level=1)
        return file.getvalue()


def timeline_figure(record: Record) -> Picture:
    """For a run that has spans but no steps."""
    figure = Picture(figsize=(11, 3), dpi=100, layout="constrained")
    Timeline(figure.add_subplot()).draw(record)
    return figure


class RunFigure:
    """Without the `timeline`, the `lower` axes are the caller's."""

    def __init__(self, timeline: bool = True, height: float = 5):
        self.figure = Picture(figsize=(11, height), dpi=100)
        self._height = height
        self._plots = speed, loss, accuracy = [self.figure.add_axes((0, 0, 1, 1)) for _ in range(3)]
        titles = ("Throughput (samples/s)", "Training loss", "Validation accuracy")
        for axes, title in zip(self._plots, titles, strict=True):
            tidy(axes, title)
            axes.xaxis.set_major_locator(MaxNLocator(5))
        speed.yaxis.set(major_locator=MaxNLocator(4), major_formatter=EngFormatter(sep=""))
        accuracy.yaxis.set(
            major_locator=MaxNLocator(4, steps=[1, 2, 5]), major_formatter=PercentFormatter(1, decimals=0)
        )
        loss.set_yscale("log")
        loss.yaxis.set(major_formatter=FuncFormatter(lambda y, _: f"{y:g}"), minor_locator=NullLocator())
        self.lower = self.figure.add_axes((0, 0, 1, 1))
        self._has_timeline = timeline
        if timeline:
            self.timeline = Timeline(self.lower)
        self._drawn: list[Artist] = []
        self._ended: WeakKeyDictionary[Record, Curves] = WeakKeyDictionary()

    def draw(
        self, records: Sequence[Record], during: Window | None = None, labels: Sequence[str] = ()
    ) -> Picture:
        """Overlay the records' curves. The last one also gets the timeline, and marks for its changes."""
        while self._drawn:
            self._drawn.pop().remove()
        self._arrange(sum(map(len, records[-1].info.hosts.values())) if records and self._has_timeline else 0)
        lines = []
        for number, record in enumerate(records):
            found, colour, latest = self._curves(record), RUNS[number % len(RUNS)], record is records[-1]
            for axes, (x, y) in zip(self._plots, (found.throughput, found.loss, found.accuracy), strict=True):
                marker = "." if len(x) < 25 and axes is not self._plots[0] else ""
                self._drawn += axes.plot(x, y, color=colour, linewidth=1.7 if latest else 1.1, marker=marker)
            lines.append(self._drawn[-1])
        self._fit_axes(" and ".join(sorted({record.info.clock for record in records})))
        if records:
            self._explain_blanks(records[-1].info)
            legend = self.figure.legend(
                lines,
                [literal(name) for name in labels or map(label, records)],
                loc="upper center",
                ncols=4,
                frameon=False,
                fontsize=8.5,
                borderaxespad=0,
                labelspacing=0.2,
            )
            self._drawn.append(legend)
            self._mark_changes(records[-1])
            if self._has_timeline:
                self.timeline.draw(records[-1], during)
        return self.figure

    def _arrange(self, ranks: int) -> None:
        """In inches. Many ranks get a taller timeline, and the curves keep their size."""
        curves = (self._height - 1.64) * 0.4
        height = self._height + float(np.interp(ranks, (4, 14, 72), (0, 0.7, 2.6)))
        self.figure.set_figheight(height)
        bottom = height - 0.56 - curves
        for number, axes in enumerate(self._plots):
            axes.set_position((0.075 + 0.322 * number, bottom / height, 0.266, curves / height))
        width = 0.91 if self._has_timeline else 0.82  # which leaves room for a legend
        self.lower.set_position((0.075, 0.42 / height, width, (bottom - 0.66 - 0.42) / height))

    def _curves(self, record: Record) -> Curves:
        if record.info.live:
            return curves(record)
        if record not in self._ended:
            self._ended[record] = curves(record)
        return self._ended[record]

    def _explain_blanks(self, info: RunInfo) -> None:
        reason = "not in these files" if info.source else "" if info.data else "a Profile has none"
        for axes in self._plots[1:] if reason else ():
            if not axes.dataLim.y1 > 0:
                self._drawn.append(remark(axes, reason))

    def _fit_axes(self, clock: str) -> None:
        speed, loss, accuracy = self._plots
        for axes in self._plots:
            axes.relim()
            axes.set_xlabel(f"{clock} time (s)".strip(), fontsize=9, labelpad=1)
        end = max(speed.dataLim.x1, accuracy.dataLim.x1, 0) or 1
        for axes in self._plots:  # a profile covers only a moment of the job whose log gives the accuracy
            axes.set_xlim(
                0, self._rounded(1.02 * (axes.dataLim.x1 if 0 < axes.dataLim.x1 < end / 20 else end))
            )
        speed.set_ylim(0, self._rounded(max(speed.dataLim.y1 * 1.15, 1)))
        accuracy.set_ylim(
            max(min(accuracy.dataLim.y0, 0.9) - 0.03, 0) if accuracy.dataLim.y0 <= 1 else 0, 1.005
        )
        low, high = (loss.dataLim.minposy, loss.dataLim.y1) if loss.dataLim.y1 > 0 else (0.1, 1)
        low, high = self._rounded(min(low / 1.3, high / 3), up=False), self._rounded(high * 1.3)
        loss.set_ylim(low, high)
        loss.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,), numticks=6))

    def _rounded(self, limit: float, up: bool = True) -> float:
        """For a figure that would rather not move its axes at every frame."""
        return limit

    def _mark_changes(self, record: Record) -> None:
        speed = self._plots[0]
        notes: list[tuple[float, dict[str, Any]]] = []  # changes too close for a label each share one
        for change in record.info.changes[-_MOST_MARKS:]:
            for axes in self._plots:
                self._drawn.append(
                    axes.axvline(change["time"], color="#777777", linewidth=0.8, linestyle=":")
                )
            if notes and change["time"] - notes[-1][0] < 0.04 * speed.get_xlim()[1]:
                notes[-1][1].update(change["settings"])
            else:
                notes.append((change["time"], dict(change["settings"])))
        for when, settings in notes:
            note = speed.text(when, 0.03, change_label(settings), fontsize=7.5, rotation=90)
            note.set(transform=speed.get_xaxis_transform(), horizontalalignment="right", clip_on=True)
            self._drawn.append(note)


def label(record: Record) -> str:
    """A run's name if it was given one, else what most sets it apart."""
    settings = record.info.settings
    if settings.get("name") or "kvstore" not in settings:
        return record.info.name
    virtual = ", virtual" if record.info.clock == "virtual" else ""
    return f"{settings['kvstore']}, {counted(settings['workers'], 'worker')}{virtual}"
