"""The timeline: a row for each rank. A worker's row has its computing above and its traffic below."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from labkit.device import Array
from labkit.plots.style import literal, phase_colours, tidy
from labkit.record.events import Columns
from labkit.record.record import Record

_STEPS_SHOWN = 3
_MOST_LABELS = 14
# Where each lane lies in a worker's row, from 0 at its top to 1 at its bottom.
_BANDS = {"main": (0.06, 0.52), "send": (0.56, 0.73), "receive": (0.75, 0.92), "comm": (0.56, 0.92)}
_THIN_BANDS = {"main": (0, 0.65), "comm": (0.65, 1)}  # for rows of a few pixels
_SERVER_BAND = (0.2, 0.8)


class Window(NamedTuple):
    start: float
    end: float
    step: int  # the last that it shows
    chosen: bool = False  # by the user, and not just the latest


def window(record: Record, count: int = _STEPS_SHOWN, last: int | None = None) -> Window | None:
    """`count` steps of the slowest worker, up to the `last`: by default, the latest before any finished.

    Of a run that has no steps, it is everything.
    """
    steps, spans = record.columns("steps"), record.columns("spans")
    if not len(steps["end"]):
        whole = len(spans["end"]) and "kvstore" not in record.info.settings
        return Window(spans["start"].min(), spans["end"].max(), -1) if whole else None
    before = _all_going(record) if last is None else np.flatnonzero(steps["step"] <= last)
    before = before if len(before) else np.array([steps["end"].argmin()])
    recent = before[np.argsort(steps["end"][before], kind="stable")[-(steps["rank"].max() + 1) * 200 :]]
    lengths = np.bincount(steps["rank"][recent], steps["end"][recent] - steps["start"][recent])
    counts = np.bincount(steps["rank"][recent])
    rows = recent[steps["rank"][recent] == np.argmax(lengths / np.maximum(counts, 1))]
    # An epoch's last step is short, and validation follows it, so prefer steps from within an epoch.
    stops = range(len(rows), max(len(rows) - 2 * _STEPS_SHOWN, count - 1), -1) if last is None else ()
    choices = (rows[stop - count : stop] for stop in stops)
    even = (each for each in choices if not (np.ptp(steps["epoch"][each]) or np.ptp(steps["samples"][each])))
    shown = next(even, rows[-count:])
    first, final = shown[0], shown[-1]
    return Window(steps["start"][first], steps["end"][final], int(steps["step"][final]), last is not None)


def _all_going(record: Record) -> Array:
    """The rows of `steps` that ended while every worker was still training and reporting."""
    steps, spans = record.columns("steps"), record.columns("spans")
    last_ends = np.zeros(steps["rank"].max() + 1)
    np.maximum.at(last_ends, steps["rank"], steps["end"])
    until = min(last_ends[last_ends > 0].min(), record.horizon)
    if record.count("spans") > len(spans["end"]) and until < np.median(spans["end"][:1000]):
        until = record.horizon  # that is so long ago that its spans are no longer held
    return np.flatnonzero(steps["end"] <= until)


class Timeline:
    def __init__(self, axes: Axes):
        self._axes = axes
        self._bars = PolyCollection([], linewidths=0, snap=False)  # snapped, a thin bar can vanish
        self._phases: dict[str, str] = {}
        self._rows: list[str] = []
        self._width = 0.0
        self._held: tuple[object, Columns] = (None, {})
        self._origin = axes.annotate(
            "", (1, 0), (0, -17), "axes fraction", "offset points", ha="right", va="top", fontsize=9
        )
        self.moving: list[Artist] = [self._bars, self._origin]  # what changes from frame to frame
        axes.add_collection(self._bars)
        axes.set_yticks([])
        tidy(axes, "Timeline")

    def draw(self, record: Record, during: Window | None = None) -> None:
        axes, hosts = self._axes, record.info.hosts
        self._label_rows([f"{role} {rank}" for role in hosts for rank in range(len(hosts[role]))])
        if not record.count("spans") or (during := during or window(record)) is None:
            self._bars.set_verts([])
            self._origin.set_text("")
            return
        start, end = during.start, during.end
        following = record.info.live and not during.chosen
        if not (following and 0.6 < (end - start) / (self._width or math.inf) < 1.7):
            self._width = end - start  # else a live run's scale would tremble
        start = end - self._width
        if self._held[0] != (record, start, end) or end > record.horizon - 1:  # old spans may be only on disk
            self._held = (record, start, end), record.spans_between(start, end)
        spans, words = self._held[1], record.words()
        unit, per_second = ("s", 1) if end - start >= 2 else ("ms", 1e3)

        server = np.array([word == "server" for word in words])[spans["role"]]
        lanes = _BANDS if len(self._rows) <= _MOST_LABELS else _THIN_BANDS
        bands = np.array([lanes.get(word, lanes["comm"]) for word in words])[spans["lane"]]
        bands[server] = _SERVER_BAND
        top, bottom = bands.T + spans["rank"] + server * len(hosts["worker"])
        left, right = (spans["start"] - start) * per_second, (spans["end"] - start) * per_second
        corners: Array = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        self._bars.set_verts(corners.transpose(2, 0, 1))
        colours = phase_colours([words[code] for code in np.unique(spans["phase"])])
        self._bars.set_facecolor(to_rgba_array([colours.get(word, "none") for word in words])[spans["phase"]])
        axes.set_xlim(0, self._width * per_second)
        axes.set_xlabel(f"{record.info.clock} time ({unit})", fontsize=9, labelpad=1)
        self._origin.set_text(f"from {start:.3f} s into the run")
        self._label_phases(phase_colours([*colours, *self._phases]) if record.info.live else colours)

    def layout(self) -> object:
        """It changes when anything but what is `moving` does."""
        return self._width, self._axes.get_xlabel(), self._rows, self._phases

    def _label_rows(self, rows: list[str]) -> None:
        if rows and rows != self._rows:
            self._rows = rows
            stride = math.ceil(len(rows) / _MOST_LABELS)
            first_server = rows.index("server 0") if "server 0" in rows else len(rows)
            shown = [*range(0, first_server - stride // 2, stride), *range(first_server, len(rows), stride)]
            self._axes.set_yticks([row + 0.5 for row in shown], [rows[row] for row in shown])
            self._axes.set_ylim(len(rows), 0)

    def _label_phases(self, phases: dict[str, str]) -> None:
        if phases != self._phases:
            self._phases = phases
            self._axes.legend(
                handles=[Patch(color=colour, label=literal(phase)) for phase, colour in phases.items()],
                loc="lower right",
                bbox_to_anchor=(1, 1),
                ncols=max(min(len(phases), 11), 1),
                frameon=False,
                fontsize=8.5,
                handlelength=1,
                handletextpad=0.4,
                columnspacing=1.1,
                borderaxespad=0,
            )
