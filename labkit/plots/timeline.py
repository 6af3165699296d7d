"""The timeline: a row for each rank, with its computing above and the traffic on its link below."""

import math
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from labkit.config.layout import Layout
from labkit.device import Array
from labkit.plots.micro_batches import MicroBatchMarks
from labkit.plots.rows import group_sizes, timeline_layout, timeline_ranks, worker_labels
from labkit.plots.style import GREY, PHASES, legend_above, literal, phase_colours, remark, tidy
from labkit.plots.window import Window, window
from labkit.record.events import Columns
from labkit.record.keys import STAGE
from labkit.record.record import Record

_MOST_LABELS = 14
_ROOMY_LEGEND = 11  # entries

# Where each lane lies in a worker's row, from 0 at its top to 1 at its bottom.
_BANDS = {
    "main": (0.06, 0.52),
    "send": (0.56, 0.73),
    "receive": (0.75, 0.92),
    "comm": (0.56, 0.92),
    "storage": (0.93, 0.99),
    "recovery": (0.56, 0.92),
    "lost": (0.06, 0.52),
}
_THIN_BANDS = {"main": (0, 0.65), "lost": (0, 0.65), "comm": (0.65, 1)}  # for rows of a few pixels


class Shown(NamedTuple):
    """The stretch of a run that is drawn, in seconds. The time axis counts from its start."""

    start: float
    end: float
    per_second: float  # the axis's units


class Timeline:
    def __init__(self, axes: Axes):
        self._axes = axes
        self._bars = PolyCollection([], linewidths=0, snap=False)  # snapped, a thin bar can vanish
        self._phases: dict[str, str] = {}
        self._rows: list[str] = []
        self._origin = axes.annotate(
            "",
            xy=(1, 0),
            xycoords="axes fraction",
            xytext=(0, -17),
            textcoords="offset points",
            ha="right",
            va="top",
            fontsize=9,
        )
        self.shown: Shown | None = None
        self.time_label = ""
        self._layout = Layout(pipeline=1, data=1, tensor=1)
        self._group_lines = LineCollection([], colors=GREY, transform=axes.get_yaxis_transform())
        axes.add_collection(self._bars)
        axes.add_collection(self._group_lines, autolim=False)
        self._marks = MicroBatchMarks(axes)
        axes.set_yticks([])
        tidy(axes, "Timeline")
        self._why_blank = remark(axes, "")

    def draw(self, record: Record, during: Window | None = None) -> None:
        info = record.info
        ranks = timeline_ranks(record)
        self._layout = timeline_layout(record)
        workers = worker_labels(record, ranks.get("worker", []))
        self._label_rows(workers + [f"server {rank}" for rank in ranks.get("server", ())])
        self._marks.clear()
        self.shown = None
        during = during or window(record)
        if during is None or not record.count("spans"):
            self._bars.set_verts([])
            self._origin.set_text("")
            self._explain_blank(bool(info.source) and not info.live)
            return
        self._explain_blank(False)

        start, width = during.start, during.end - during.start
        spans = record.spans_between(start, during.end)
        if record.count("stand_ins"):
            spans = _by_row(spans, ranks["worker"])
            ranks["worker"] = list(range(len(workers)))
        unit, per_second = ("s", 1) if width >= 2 else ("ms", 1e3)

        words = record.words()  # the spans' text columns hold positions in this list
        spans = _with_servers_links(spans, words)
        left = (spans["start"] - start) * per_second
        right = (spans["end"] - start) * per_second
        top, bottom = self._heights(spans, words, workers=ranks["worker"])
        corners: Array = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
        self._bars.set_verts(corners.transpose(2, 0, 1))  # span, corner, x or y
        self._axes.set_xlim(0, width * per_second)
        if self._layout.pipeline > 1:
            spans, words = with_pipeline_phases(spans, words)
            bars = {"left": left, "right": right, "top": top, "bottom": bottom}
            self._marks.draw(spans, words, bars, rows_a_stage=self._layout.data * self._layout.tensor)

        colours = phase_colours([words[code] for code in np.unique(spans["phase"])])
        colour_of_word = to_rgba_array([colours.get(word, "none") for word in words])
        self._bars.set_facecolor(colour_of_word[spans["phase"]])
        self._label_phases(colours)

        self.shown = Shown(start, during.end, per_second)
        self.time_label = f"{info.clock} time ({unit})"
        self._axes.set_xlabel(self.time_label, fontsize=9, labelpad=1)
        self._origin.set_text(f"from {start:.3f} s into the run")

    def _explain_blank(self, is_log: bool) -> None:
        self._why_blank.set_text("a log has no phases" if is_log else "")
        self._axes.xaxis.set_visible(not is_log)

    def _heights(self, spans: Columns, words: list[str], workers: list[int]) -> tuple[Array, Array]:
        """The top and the bottom of each span's bar. A row is 1 high, and servers' rows follow workers'."""
        lanes = _BANDS if len(self._rows) <= _MOST_LABELS else _THIN_BANDS
        band_of_word = np.array([lanes.get(word, lanes["comm"]) for word in words])
        bands = band_of_word[spans["lane"]]
        on_server = np.array([word == "server" for word in words])[spans["role"]]
        rows = np.where(on_server, len(workers) + spans["rank"], np.searchsorted(workers, spans["rank"]))
        top, bottom = bands.T + rows
        return top, bottom

    def _label_rows(self, rows: list[str]) -> None:
        if not rows or rows == self._rows:
            return
        self._rows = rows
        stride = math.ceil(len(rows) / _MOST_LABELS)
        if self._layout.replica_size > 1:  # so that each label is of the first worker in its group
            stride = min((size for size in group_sizes(self._layout) if size >= stride), default=stride)
        first_server = rows.index("server 0") if "server 0" in rows else len(rows)
        workers = range(0, first_server - stride // 2, stride)  # none so late that it touches "server 0"
        servers = range(first_server, len(rows), stride)
        labelled = [*workers, *servers]
        self._axes.set_yticks([row + 0.5 for row in labelled], [rows[row] for row in labelled])
        self._axes.set_ylim(len(rows), 0)
        self._divide_groups()

    def _divide_groups(self) -> None:
        """A line between stages, and if there is room, a finer one between the replicas within a stage."""
        stages, replicas, tensor = self._layout
        widths: dict[int, float] = {}  # by row
        if tensor > 1 and stages * replicas <= _MOST_LABELS:
            widths |= dict.fromkeys(range(tensor, len(self._rows), tensor), 0.3)
        if stages > 1 and replicas * tensor > 1:
            widths |= dict.fromkeys(range(replicas * tensor, len(self._rows), replicas * tensor), 1.0)
        self._group_lines.set_segments([[(0, row), (1, row)] for row in widths])
        self._group_lines.set_linewidth(list(widths.values()) or 0)

    def _label_phases(self, phases: dict[str, str]) -> None:
        if phases != self._phases:
            self._phases = phases
            is_crowded = len(phases) > _ROOMY_LEGEND - (
                self._layout.replica_size > 1
            )  # long labels take room
            if is_crowded:  # so of phases that share a colour, one name has to do
                main_ones_last = sorted(phases, key=lambda phase: phase in PHASES)
                by_colour = {phases[phase]: phase for phase in main_ones_last}
                phases = phase_colours(list(by_colour.values()))
            handles = [Patch(color=colour, label=literal(phase)) for phase, colour in phases.items()]
            legend_above(self._axes, handles, is_crowded)


def _with_servers_links(spans: Columns, words: list[str]) -> Columns:
    """Only the worker records a push or a pull. It crosses the server's link too, so draw it there."""
    if "server" not in words:
        return spans
    is_transfer = np.array([word in ("push", "pull") for word in words])[spans["phase"]]
    copies = {name: column[is_transfer & (spans["peer"] >= 0)] for name, column in spans.items()}
    copies["rank"] = copies["peer"]
    copies["role"] = np.full_like(copies["role"], words.index("server"))
    return {name: np.concatenate([column, copies[name]]) for name, column in spans.items()}


def _by_row(spans: Columns, workers: list[int]) -> Columns:
    """The spans of these workers, each with its row in place of its rank."""
    has_row = np.isin(spans["rank"], workers)
    shown = {name: column[has_row] for name, column in spans.items()}
    return shown | {"rank": np.searchsorted(workers, shown["rank"])}


def with_pipeline_phases(spans: Columns, words: list[str]) -> tuple[Columns, list[str]]:
    """A wait for another stage shows as `bubble`, and a pass for the weights' gradients as `weights`."""
    words = [*words, "bubble", "weights"]
    is_bubble = np.array([word == STAGE for word in words])[spans["key"]]
    is_of_weights = np.array([word.endswith(", weights") for word in words])[spans["key"]]
    phases = np.select([is_bubble, is_of_weights], [len(words) - 2, len(words) - 1], spans["phase"])
    return spans | {"phase": phases}, words
