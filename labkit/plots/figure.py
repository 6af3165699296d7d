"""The figure of a run: curves, a timeline and memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import (
    EngFormatter,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
    PercentFormatter,
)

from labkit.plots.curves import Curves, curves, is_judged_by_loss, time_label, why_blank
from labkit.plots.labels import distinct_labels, spaced_marks
from labkit.plots.linear_axis import fit_linear_axis, use_linear_axis
from labkit.plots.memory import MemoryPlot
from labkit.plots.metric_row import MetricPlots
from labkit.plots.metrics import metric_curve
from labkit.plots.picture import Picture
from labkit.plots.rows import timeline_layout, timeline_ranks
from labkit.plots.style import GUIDE_LINE, PHASES, change_label, draw_curve, literal, remark, run_colour, tidy
from labkit.plots.timeline import Timeline
from labkit.plots.window import Window
from labkit.record.record import Record, RunInfo

_LABEL_WIDTH = 0.04  # of the time axis; changes that are closer together share a label

# Heights in inches, from the top of the figure down
_ABOVE_CURVES = 0.56
_BELOW_CURVES = 0.66
_BELOW_TIMELINE = 0.42
_MARGINS = 1.64  # those three together
_CURVES_SHARE = 0.4  # of what the margins leave
_MEMORY = 0.8
_ABOVE_MEMORY = 0.68  # for its title, and the timeline's time axis

# Widths, as shares of the figure's
_LEFT = 0.075
_CURVE_WIDTH = 0.266
_CURVE_SPACING = 0.322
_FULL_WIDTH = 0.91
_LABEL_PART = 0.055  # for each further part of a row's label, as in "stage 1, replica 0"


def figure_of(records: Sequence[Record]) -> Picture:
    """A run of `spmd` has spans but no steps, and so only a timeline."""
    info = records[-1].info
    if "kvstore" in info.settings or info.source or records[-1].count("steps"):
        return RunFigure().draw(records)
    figure = Picture(figsize=(11, 3), dpi=100, layout="constrained")
    Timeline(figure.add_subplot()).draw(records[-1])
    return figure


class _Plots(NamedTuple):
    """The top row, from left to right."""

    throughput: Axes
    loss: Axes
    validation: Axes  # the accuracy, or else the loss


class RunFigure:
    """Three plots above the `lower` axes, which hold the `timeline`, or else are the caller's to fill.

    If the runs have metrics of the user's own, a row of small plots comes between. If the last run
    counted its memory, a plot of that goes under the timeline.
    """

    def __init__(self, timeline: bool = True, height: float = 5):
        self.figure = Picture(figsize=(11, height), dpi=100)
        self._height = height
        self._plots = _Plots(
            throughput=self._add_plot("Throughput (samples/s)"),
            loss=self._add_plot("Training loss"),
            validation=self._add_plot("Validation accuracy"),
        )
        self._plots.throughput.yaxis.set(major_locator=MaxNLocator(4), major_formatter=FuncFormatter(_rate))
        _use_log_axis(self._plots.loss)
        _use_accuracy_axis(self._plots.validation)
        self._judged_by_loss = False
        self._metrics = MetricPlots(self.figure, _LEFT, _FULL_WIDTH, gap=_CURVE_SPACING - _CURVE_WIDTH)
        self.lower = self.figure.add_axes((0, 0, 1, 1))
        self._has_timeline = timeline
        if timeline:
            self.timeline = Timeline(self.lower)
        self._memory: MemoryPlot | None = None
        self._drawn: list[Artist] = []  # what the next `draw` removes

    def draw(
        self, records: Sequence[Record], during: Window | None = None, labels: Sequence[str] = ()
    ) -> Picture:
        """Overlay the records' curves. The last one also gets the timeline."""
        while self._drawn:
            self._drawn.pop().remove()
        runs = [curves(record) for record in records]
        self._choose_validation(is_judged_by_loss(records, runs))
        names = [name for run in reversed(runs) for name in run.metric_names]  # the latest run's first
        self._metrics.choose(list(dict.fromkeys(names)))
        timeline_rows = 0
        indent = 0.0
        if records and self._has_timeline:
            timeline_rows = sum(len(ranks) for ranks in timeline_ranks(records[-1]).values())
            layout = timeline_layout(records[-1])
            if layout.replica_size > 1:
                indent = _LABEL_PART * (sum(length > 1 for length in layout) - 1)
            if records[-1].count("stand_ins"):  # each label says for how many workers its row stands
                indent = max(indent, 0) + _LABEL_PART
        self._choose_memory(bool(records) and self._has_timeline and records[-1].count("memory") > 0)
        self._arrange(timeline_rows, indent)

        lines = []
        for number, (record, run) in enumerate(zip(records, runs, strict=True)):
            colour = run_colour(number)
            bold = record is records[-1]
            lines.append(self._draw_curves(run, colour, bold))
            self._draw_metrics(record, run, colour, bold)
        self._fit_axes(time_label(records))
        if not records:
            return self.figure

        latest = records[-1]
        self._explain_blanks(latest.info)
        self._draw_legend(lines, labels or distinct_labels(records))
        for number, record in enumerate(records):
            self._mark_changes(record, run_colour(number))
        self._mark_failures(latest)
        if self._has_timeline:
            self.timeline.draw(latest, during)
        if self._memory:
            self._memory.draw(latest, self.timeline)
        return self.figure

    def _choose_memory(self, is_shown: bool) -> None:
        if is_shown and not self._memory:
            self._memory = MemoryPlot(self.figure.add_axes((0, 0, 1, 1)))  # `_arrange` gives it its place
        elif self._memory and not is_shown:
            self._memory.axes.remove()
            self._memory = None

    @property
    def _all_plots(self) -> list[Axes]:
        """Those whose x axis is the time since the run began."""
        return [*self._plots, *self._metrics.plots.values()]

    def _choose_validation(self, by_loss: bool) -> None:
        if by_loss == self._judged_by_loss:
            return
        self._judged_by_loss = by_loss
        axes = self._plots.validation
        tidy(axes, "Validation loss" if by_loss else "Validation accuracy")
        if by_loss:
            use_linear_axis(axes)
        else:
            _use_accuracy_axis(axes)

    def _add_plot(self, title: str) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))  # `_arrange` gives it its place
        tidy(axes, title)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        return axes

    def _arrange(self, timeline_rows: int, indent: float) -> None:
        """Many ranks get a taller timeline, and the curves keep their size. Long labels `indent` it."""
        extra_inches = float(np.interp(timeline_rows, xp=(4, 14, 72), fp=(0, 0.7, 2.6)))
        memory_inches = _MEMORY + _ABOVE_MEMORY if self._memory else 0
        height = self._height + extra_inches + self._metrics.height + memory_inches
        self.figure.set_figheight(height)

        curves_height = (self._height - _MARGINS) * _CURVES_SHARE
        curves_bottom = height - _ABOVE_CURVES - curves_height
        for number, axes in enumerate(self._plots):
            left = _LEFT + _CURVE_SPACING * number
            axes.set_position((left, curves_bottom / height, _CURVE_WIDTH, curves_height / height))

        self._metrics.place(top=curves_bottom)

        lower_width = _FULL_WIDTH if self._has_timeline else 0.82  # which leaves room for a legend
        lower_bottom = _BELOW_TIMELINE + memory_inches
        lower_height = curves_bottom - self._metrics.height - _BELOW_CURVES - lower_bottom
        left, width = _LEFT + indent, lower_width - indent
        self.lower.set_position((left, lower_bottom / height, width, lower_height / height))
        if self._memory:
            self._memory.axes.set_position((left, _BELOW_TIMELINE / height, width, _MEMORY / height))

    def _draw_curves(self, run: Curves, colour: str, bold: bool) -> Artist:
        """Return a line that can stand for the run in a legend."""
        validation = run.validation_loss if self._judged_by_loss else run.accuracy
        self._drawn += [
            draw_curve(self._plots.throughput, run.throughput, colour, bold, dots=False),
            draw_curve(self._plots.loss, run.loss, colour, bold),
            draw_curve(self._plots.validation, validation, colour, bold),
        ]
        return self._drawn[-1]

    def _draw_metrics(self, record: Record, run: Curves, colour: str, bold: bool) -> None:
        for name, axes in self._metrics.plots.items():
            if name in run.metric_names:
                if name not in run.metrics:
                    run.metrics[name] = metric_curve(record, name)
                self._drawn.append(draw_curve(axes, run.metrics[name], colour, bold))

    def _draw_legend(self, lines: list[Artist], names: Sequence[str]) -> None:
        legend = self.figure.legend(
            lines,
            [literal(name) for name in names],
            loc="upper center",
            ncols=4,
            frameon=False,
            fontsize=8.5,
            borderaxespad=0,
            labelspacing=0.2,
        )
        self._drawn.append(legend)

    def _explain_blanks(self, info: RunInfo) -> None:
        for axes in self._metrics.plots.values():
            if _is_blank(axes):
                self._drawn.append(remark(axes, "no finite value"))
        for axes in self._plots:
            if _is_blank(axes) and (reason := why_blank(info, axes is self._plots.throughput)):
                self._drawn.append(remark(axes, reason))

    # An axes' `dataLim` is the box around what it plots: x0 to x1, and y0 to y1. If that is nothing, the
    # box is inside out, from infinity to minus infinity.

    def _fit_axes(self, label: str) -> None:
        for axes in self._all_plots:
            axes.relim()
        self._fit_time(label)
        self._fit_throughput()
        self._fit_loss(self._plots.loss)
        if self._judged_by_loss:
            self._fit_loss(self._plots.validation)
        else:
            self._fit_accuracy()
        for axes in self._metrics.plots.values():
            fit_linear_axis(axes)

    def _fit_time(self, label: str) -> None:
        end = max(0, *(axes.dataLim.x1 for axes in self._all_plots)) or 1
        for axes in self._all_plots:
            # A profiler's trace covers only a moment of the job whose log gives the accuracy.
            is_a_moment = axes in self._plots and 0 < axes.dataLim.x1 < end / 20
            own_end = axes.dataLim.x1 if is_a_moment else end
            axes.set_xlim(0, 1.02 * own_end)
            axes.set_xlabel(label, fontsize=9, labelpad=1)

    def _fit_throughput(self) -> None:
        axes = self._plots.throughput
        axes.set_ylim(0, max(axes.dataLim.y1 * 1.15, 1))

    def _fit_loss(self, axes: Axes) -> None:
        """Logarithmic, unless that would hide a loss that is zero or negative."""
        if axes.dataLim.y0 > 0:
            if axes.get_yscale() != "log":
                _use_log_axis(axes)
            self._fit_log_axis(axes)
        else:
            if axes.get_yscale() != "linear":
                use_linear_axis(axes)
            fit_linear_axis(axes)

    def _fit_log_axis(self, axes: Axes) -> None:
        lowest, highest = axes.dataLim.minposy, axes.dataLim.y1
        if not highest > 0:
            lowest, highest = 0.1, 1
        bottom = min(lowest / 1.3, highest / 3)
        top = highest * 1.3
        axes.set_ylim(bottom, top)
        ticks_a_decade = (1, 2, 5) if top < 60 * bottom else (1,)
        axes.yaxis.set_major_locator(LogLocator(subs=ticks_a_decade, numticks=6))

    def _fit_accuracy(self) -> None:
        axes = self._plots.validation
        lowest = axes.dataLim.y0 if axes.dataLim.y0 <= 1 else 0
        axes.set_ylim(max(min(lowest, 0.9) - 0.03, 0), 1.005)

    def _mark_changes(self, record: Record, colour: str) -> None:
        """A dotted line on each plot for each live change, with its label on the first."""
        labelled = self._plots.throughput
        _, end = labelled.get_xlim()
        style: dict[str, Any] = GUIDE_LINE | {"color": colour}
        for mark in spaced_marks(record.info, _LABEL_WIDTH * end):
            for axes in self._all_plots:
                self._drawn.append(axes.axvline(mark.time, **style))
            if mark.settings:
                words = change_label(mark.settings)
                text = labelled.text(mark.time, 0.03, words, fontsize=7.5, rotation=90, color=colour)
                text.set(transform=labelled.get_xaxis_transform(), horizontalalignment="right", clip_on=True)
                self._drawn.append(text)

    def _mark_failures(self, record: Record) -> None:
        """A cross on the time axis of the throughput, for each."""
        if times := [failure.time for failure in record.info.failures]:
            style: dict[str, Any] = {"color": PHASES["repeated"], "markersize": 5, "clip_on": False}
            self._drawn += self._plots.throughput.plot(times, [0] * len(times), "x", **style)


def _use_log_axis(axes: Axes) -> None:
    # It starts from the values, as a linear axis's limits may be negative.
    highest = 1 if _is_blank(axes) else axes.dataLim.y1
    axes.set_ylim(highest / 3, highest)
    axes.set_yscale("log")
    axes.yaxis.set(major_formatter=FuncFormatter(lambda y, _: f"{y:g}"), minor_locator=NullLocator())


def _use_accuracy_axis(axes: Axes) -> None:
    axes.set_yscale("linear")
    axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5]))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _is_blank(axes: Axes) -> bool:
    return axes.dataLim.y0 > axes.dataLim.y1


def _rate(value: float, _position: Any = None) -> str:
    """
    >>> _rate(0.6), _rate(12_000)
    ('0.6', '12k')
    """
    return f"{value:g}" if value < 1 else EngFormatter(sep="")(value)
