"""Warnings about what a run learns, however fast it goes."""

import numpy as np
import pandas as pd

from labkit.analysis import evidence
from labkit.analysis.steady import SteadyState
from labkit.record.record import Record

_PARTS = 20  # into which the loss curve is averaged
_ROUNDING, _FAR = 1e-4, 0.1  # replicas' distance from their mean, relative to its size


def divergence(record: Record) -> str | None:
    cure = "Try a lower lr, less momentum or clip_norm."
    if "FloatingPointError" in str(record.info.error):
        return f"The run diverged: its numbers stopped being finite. {cure}"
    steps = record.columns("steps")
    known = np.isfinite(steps["loss"])
    if known.sum() < _PARTS:
        return None
    losses = steps["loss"][known][np.argsort(steps["end"][known], kind="stable")]
    parts = [part.mean() for part in np.array_split(losses, _PARTS)]
    first, last = losses[: record.info.settings["workers"]].mean(), parts[-1]
    # A network whose units have died settles at the loss of a guess, which is about where it began.
    relapsed = last > 0.8 * first and (max(parts) > 1.5 * first or min(parts) < 0.5 * first)
    if record.info.resumed or first <= 0 or not (last > 1.5 * first or relapsed):
        return None
    return (
        f"The run seems to have diverged: the loss began at {first:.3g}, ranged from {min(parts):.3g} to "
        f"{max(parts):.3g}, and is now {last:.3g}. {cure}"
    )


def staleness(steady: SteadyState) -> str | None:
    """Equal workers each miss the other N - 1 workers' updates. Twice that, or over six, is high."""
    means = evidence.staleness(steady)["mean"]
    if means.empty or means.max() <= min(2 * max(len(means) - 1, 1), 6):
        return None
    return (
        f"Staleness is high: rank {means.idxmax()}'s gradients are {means.max():.1f} updates old on average. "
        "Try dist_ssp, the dcasgd optimizer, or less momentum."
    )


def drift(record: Record) -> str | None:
    """From the latest few weights that all workers noted at the same step."""
    samples = pd.DataFrame(record.columns("replicas"))
    whole = samples[samples.groupby("step")["rank"].transform("nunique") == record.info.settings["workers"]]
    if whole.empty:
        return None
    latest = whole[whole["step"] == whole["step"].max()].sort_values("rank", kind="stable")
    values = latest["value"].to_numpy(float).reshape(record.info.settings["workers"], -1)
    mean, identical = values.mean(axis=0), latest["identical"].all()
    distance = np.linalg.norm(values - mean, axis=1).max() / (np.linalg.norm(mean) or 1)
    if not distance > (_ROUNDING if identical else _FAR):
        return None
    cure = (
        "This store should keep them equal, so check its exchange."
        if identical
        else "Average them more often."
    )
    return (
        f"Replicas have drifted apart: by {distance:.2%} of their size at step {latest['step'].max()}. {cure}"
    )
