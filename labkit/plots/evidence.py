"""Bar charts of the tables behind a verdict, and of a comparison."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from labkit.plots.figure import Picture
from labkit.plots.style import PHASES, RUNS, literal, phase_colours, tidy

_MOST_LABELS = 12
_COLOURS = {
    "hidden": PHASES["backward"], "exposed": PHASES["pull"], "for others": PHASES["wait"],
    "bytes in": PHASES["push"], "bytes out": PHASES["pull"], "copy": PHASES["copy"],
    "mean": RUNS[0], "max": RUNS[5], "working": PHASES["update"],
}  # fmt: skip


def bars(axes: Axes, table: pd.DataFrame, title: str, unit: str, scale: float = 1) -> None:
    """A bar for each row, made of its columns."""
    names = [str(column).replace("_", " ") for column in table]
    colours = phase_colours(names) if "wait" in names or "forward" in names else _COLOURS
    rows, left = np.arange(len(table)), np.zeros(len(table))
    for name, (_, column) in zip(names, table.fillna(0).items(), strict=True):
        widths = column.to_numpy(float) * scale
        axes.barh(rows, widths, 0.8, left, color=colours.get(name, RUNS[0]), label=literal(name))
        left += widths
    stride, kind = math.ceil(len(table) / _MOST_LABELS), table.index.name
    labels = [" ".join(map(str, row)) if isinstance(row, tuple) else str(row) for row in table.index]
    prefix = f"{kind} " if kind in ("rank", "server") else ""
    axes.set_yticks(rows[::stride], [literal(prefix + label) for label in labels[::stride]])
    margin = 0.6 + max(3 - len(table), 0) / 2  # so that a lone bar is not a slab
    axes.set(
        ylim=(len(table) - 1 + margin, -margin), xlim=(0, 100 if "%" in unit else left.max() * 1.03 or 1)
    )
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set_xlabel(unit, fontsize=9)
    tidy(axes, title)
    if len(names) > 1:
        style = {"frameon": False, "fontsize": 8, "handlelength": 1, "borderaxespad": 0, "labelspacing": 0.3}
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), **style)


def _charts(name: str, table: pd.DataFrame, clock: str) -> list[Callable[[Axes], None]]:
    time = f"{clock} ms a step"
    if name == "staleness":  # stacked, so that a bar ends at the worst
        table = table.assign(max=table["max"] - table["mean"])
    choices: dict[str, list[tuple[list[str], str, str, float]]] = {
        "phases": [([*table], "Where a step goes", time, 1e3)],
        "arrivals": [(["last"], "Who arrives last", "% of steps", 100)],
        "communication": [([*table], "Communication", time, 1e3)],
        "servers": [
            (["bytes_in", "bytes_out"], "Servers' traffic", "MB a step", 1e-6),
            (["working"], "Servers' sums and updates", time, 1e3),
        ],
        "staleness": [([*table], "Staleness", "updates", 1)],
        "processes": [
            (["cpu"], "CPU use", "cores", 1),
            (["memory"], "Memory", "MB", 1e-6),
            (["gpu_load"], "GPU use", "% of the time", 100),
            (["gpu_memory"], "GPU memory", "GB", 1e-9),
            (["copy"], "Copying", time, 1e3),
        ],
    }
    return [
        partial(bars, table=table[columns], title=title, unit=unit, scale=scale)
        for columns, title, unit, scale in choices[name]
        if set(columns) <= set(table)
    ]


def evidence_figure(tables: Mapping[str, pd.DataFrame], clock: str) -> Picture:
    charts = [chart for name, table in tables.items() for chart in _charts(name, table, clock)]
    columns = min(max(len(charts), 1), 2 if len(charts) == 4 else 3)
    rows = max(math.ceil(len(charts) / columns), 1)
    figure = Picture(figsize=(11 if columns > 1 else 6, 1.9 * rows + 0.4), layout="constrained")
    for number, chart in enumerate(charts, start=1):
        chart(figure.add_subplot(rows, columns, number))
    return figure
