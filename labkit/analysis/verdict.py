"""Why a run is slow. It reads what was recorded as happening, and never a planted straggler or slow host."""

import math
from dataclasses import replace

from labkit.analysis import causes, evidence, health, stragglers
from labkit.analysis.finding import Finding, about
from labkit.analysis.stretch import Stretch, largest
from labkit.analysis.summary import duration


def verdict(stretch: Stretch) -> Finding:
    """The chief finding, with any others among its notes."""
    if stretch.steps.empty:
        return Finding(None, math.nan, "There are no training steps to judge.")
    if stretch.spans.empty:
        return _from_speeds(stretch)
    # A straggler or a shortage of cores distorts every other time, so those come first.
    slow_rank = stragglers.straggler(stretch)
    found = _by_gain(slow_rank, causes.contention(stretch))
    found += _by_gain(causes.slow_exchange(stretch), causes.slow_input(stretch))
    chief = found[0] if found else _compute(stretch)
    jitter = None if slow_rank or chief.bottleneck == "contention" else stragglers.jitter(stretch)
    also = [f"Also: {finding.sentence}" for finding in found[1:]]
    return replace(chief, notes=chief.notes + also + ([jitter] if jitter else []))


def warnings(stretch: Stretch) -> list[str]:
    found = health.divergence(stretch.record), health.staleness(stretch), health.drift(stretch.record)
    return [warning for warning in found if warning]


def _by_gain(*findings: Finding | None) -> list[Finding]:
    return sorted(filter(None, findings), key=lambda finding: -finding.speedup)


def _compute(stretch: Stretch) -> Finding:
    means = evidence.phases(stretch).mean().drop("wait", errors="ignore")
    phase = str(means.idxmax())
    sentence = (
        f"The run is bound by its own computing: {means.sum() / stretch.step:.0%} of a "
        f"{duration(stretch.step)} step is the workers' own work, most of it in {phase}."
    )
    return Finding("compute", 1.0, sentence, phase=phase)


def _from_speeds(stretch: Stretch) -> Finding:
    """A log has speeds and no phases. It can show a slow worker only if the others do not wait for it."""
    totals = stretch.steps.groupby("rank")[["samples", "length"]].sum()
    speeds = totals["samples"] / totals["length"]
    rank = largest(-speeds)
    usual = speeds.drop(rank).median()
    if stretch.record.facts.data.get("ranks_known", True) and speeds[rank] < 0.8 * usual:
        speedup = 1 + (usual - speeds[rank]) / speeds.sum()
        sentence = (
            f"Rank {rank} does {speeds[rank]:.4g} samples/s against {usual:.4g} elsewhere; "
            f"fixing that gives {about(speedup)}."
        )
        return Finding("straggler", speedup, sentence, rank)
    sentence = (
        f"A worker does {speeds.mean():.4g} samples/s. With no times for phases, there is no telling why."
    )
    return Finding(None, math.nan, sentence)
