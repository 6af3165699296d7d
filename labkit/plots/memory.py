"""The memory of the fullest worker, stacked by kind, on the timeline's time axis."""

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from labkit.plots.style import GREY, MEMORY, legend_above, tidy
from labkit.plots.timeline import Timeline
from labkit.record.memory import peak_by_worker
from labkit.record.record import Record

_HEADROOM = 1.08


class MemoryPlot:
    def __init__(self, axes: Axes):
        self.axes = axes
        self._stack: list[Artist] = []
        self._kinds: list[str] = []
        # The peak may last only a moment, within a pass, and then the stack does not show it.
        self._peak = axes.axhline(0, color=GREY, linewidth=0.9, linestyle=":")
        axes.yaxis.set(major_locator=MaxNLocator(3), major_formatter=EngFormatter(unit="B"))

    def draw(self, record: Record, timeline: Timeline) -> None:
        """The timeline must have been drawn, as this shows the same stretch of the run."""
        while self._stack:
            self._stack.pop().remove()
        memory = pd.DataFrame(record.columns("memory"))
        peaks = peak_by_worker(memory)
        rank, most = peaks.idxmax(), peaks.max()
        held = _held_by_kind(memory[memory["rank"] == rank]).rename(columns=dict(enumerate(record.words())))
        kinds = [kind for kind in MEMORY if kind in held and held[kind].any()]

        peak = EngFormatter(unit="B", places=1)(most)
        tidy(self.axes, f"Memory of the fullest worker (rank {rank}), at most {peak} (dotted)")
        self._peak.set_ydata([most, most])
        self.axes.set_ylim(0, _HEADROOM * most or 1)
        if kinds != self._kinds:
            self._kinds = kinds
            legend_above(self.axes, [Patch(color=MEMORY[kind], label=kind) for kind in kinds])
        if not (timeline.shown and kinds):
            return

        start, end, per_second = timeline.shown
        held = _between(held[kinds], start, end)
        times = (held.index.to_numpy() - start) * per_second
        colours = [MEMORY[kind] for kind in kinds]
        stack = self.axes.stackplot(times, held.to_numpy().T, colors=colours, labels=kinds, step="post", lw=0)
        self._stack = list(stack)
        self.axes.set_xlim(0, (end - start) * per_second)
        self.axes.set_xlabel(timeline.time_label, fontsize=9, labelpad=1)


def _held_by_kind(rows: pd.DataFrame) -> pd.DataFrame:
    """From one worker's rows: a column for each kind, with all that it held at each time."""
    by_row = rows.pivot(columns="kind", values="bytes").ffill().fillna(0)
    return by_row.set_index(rows["time"])


def _between(held: pd.DataFrame, start: float, end: float) -> pd.DataFrame:
    """A row holds until the next, so this begins with the last one before `start`, and goes on to `end`."""
    first, stop = np.searchsorted(held.index, [start, end], "right")
    shown = held.iloc[max(first - 1, 0) : stop]
    return pd.concat([shown, shown.tail(1).rename(index=lambda _: end)])
