"""Throughput, loss and accuracy against time, thinned to what a plot can show."""

from dataclasses import dataclass

import numpy as np

from labkit.device import Array
from labkit.record.record import Record, by_rank

_POINTS = 120

Curve = tuple[Array, Array]  # seconds, and values


@dataclass
class Curves:
    throughput: Curve
    loss: Curve
    accuracy: Curve


def curves(record: Record) -> Curves:
    steps, epochs = record.columns("steps"), record.columns("epochs")
    kept = np.unique(
        np.linspace(0, len(epochs["time"]) - 1, min(len(epochs["time"]), 4 * _POINTS)).astype(int)
    )
    accuracy = epochs["time"][kept], epochs["accuracy"][kept]
    if not len(steps["end"]):
        return Curves((np.empty(0), np.empty(0)), (np.empty(0), np.empty(0)), accuracy)
    ranks = by_rank(steps["rank"])
    # While a run is live, the ranks' latest rows arrive at different times; stop where all have reported.
    ends = [steps["end"][rows[-1]] for rows in ranks]
    start, end = steps["start"].min(), min(ends) if record.horizon < np.inf else max(ends)
    bins = int(np.clip(max(map(len, ranks)) // 2, 1, _POINTS))
    edges = np.linspace(start, end, bins + 1)
    done = np.zeros(bins + 1)  # samples so far, with each step's spread evenly over its length
    for rows in ranks:
        times = np.concatenate([steps["start"][rows[:1]], steps["end"][rows]])
        done += np.interp(edges, times, np.concatenate([[0], np.cumsum(steps["samples"][rows])]))
    speed = np.diff(done) / np.diff(edges)
    return Curves((edges, np.concatenate([speed[:1], speed])), _loss(steps, edges), accuracy)


def _loss(steps: dict[str, Array], edges: Array) -> Curve:
    known = np.isfinite(steps["loss"]) & (steps["end"] <= edges[-1])
    times, samples = steps["end"][known], steps["samples"][known]
    counts = np.histogram(times, len(edges) - 1, (edges[0], edges[-1]), weights=samples)[0]
    sums = np.histogram(times, len(edges) - 1, (edges[0], edges[-1]), weights=samples * steps["loss"][known])[
        0
    ]
    return edges[1:][counts > 0], sums[counts > 0] / counts[counts > 0]
