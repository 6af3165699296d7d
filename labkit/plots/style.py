"""One colour a phase, everywhere. They come from Okabe and Ito's and Paul Tol's colour-blind-safe sets."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.text import Text

PHASES = {
    "data": "#DDCC77",
    "forward": "#56B4E9",
    "backward": "#0072B2",
    "copy": "#882255",
    "push": "#E69F00",
    "wait": "#DDDDDD",
    "pull": "#D55E00",
    "allreduce": "#CC79A7",
    "update": "#009E73",
    "validate": "#555555",
    "other": "#999999",
}
_ALIKE = dict.fromkeys(
    ("reduce", "broadcast", "reduce_scatter", "allgather", "gather", "scatter"), "allreduce"
)
_ALIKE |= {"barrier": "wait", "checkpoint": "validate", "pushpull": "push"}

RUNS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555", "#882255")


_OTHERS = ("#999933", "#332288", "#44AA99", "#AA4499", "#117733", "#CC6677")  # for users' own phases


def phase_colours(phases: list[str]) -> dict[str, str]:
    """Each phase's colour, in the order of a step."""
    known = {phase: PHASES[kind] for kind in PHASES for phase in phases if _ALIKE.get(phase, phase) == kind}
    others = sorted(set(phases) - known.keys())
    return known | {phase: _OTHERS[number % len(_OTHERS)] for number, phase in enumerate(others)}


def tidy(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", fontsize=10, y=1.0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8.5, length=3)


def remark(axes: Axes, text: str) -> Text:
    """Say why a plot is empty."""
    return axes.text(0.5, 0.5, text, ha="center", color="#777777", transform=axes.transAxes)


def literal(text: str) -> str:
    """Users' words, which matplotlib must not read as maths."""
    return text.replace("$", r"\$")


def change_label(settings: dict[str, Any]) -> str:
    words = []
    for name, value in settings.items():
        if name == "stragglers":
            words.append(" and ".join(f"slow {s['rank']}" for s in value) or "no straggler")
        else:
            words.append(
                f"{name.removesuffix('_size').replace('_', ' ')} {value:{'.3g' if name == 'lr' else 'd'}}"
            )
    return ", ".join(words)
