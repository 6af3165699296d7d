"""Why a run is slow. It reads what was recorded as happening, and never a planted straggler or slow host."""

import math
from dataclasses import replace

from labkit.analysis import causes, evidence, health, stragglers
from labkit.analysis.finding import Finding, about
from labkit.analysis.steady import SteadyState, largest
from labkit.analysis.summary import duration


def verdict(steady: SteadyState) -> Finding:
    """The chief finding, with any others among its notes."""
    if steady.steps.empty:
        return Finding(None, math.nan, "There are no training steps to judge.")
    if steady.spans.empty:
        return _from_speeds(steady)
    # A straggler or a shortage of cores distorts every other time, so those come first.
    slow_rank = stragglers.straggler(steady)
    found = _by_gain(slow_rank, causes.contention(steady))
    found += _by_gain(causes.slow_exchange(steady), causes.slow_input(steady))
    chief = found[0] if found else _compute(steady)
    jitter = None if slow_rank or chief.bottleneck == "contention" else stragglers.jitter(steady)
    also = [f"Also: {finding.sentence}" for finding in found[1:]]
    return replace(chief, notes=chief.notes + also + ([jitter] if jitter else []))


def warnings(steady: SteadyState) -> list[str]:
    found = health.divergence(steady.record), health.staleness(steady), health.drift(steady.record)
    return [warning for warning in found if warning]


def _by_gain(*findings: Finding | None) -> list[Finding]:
    return sorted(filter(None, findings), key=lambda finding: -finding.speedup)


def _compute(steady: SteadyState) -> Finding:
    means = evidence.phases(steady).mean().drop("wait", errors="ignore")
    phase = str(means.idxmax())
    sentence = (
        f"The run is bound by its own computing: {means.sum() / steady.step:.0%} of a "
        f"{duration(steady.step)} step is the workers' own work, most of it in {phase}."
    )
    return Finding("compute", 1.0, sentence, phase=phase)


def _from_speeds(steady: SteadyState) -> Finding:
    """A log has speeds and no phases. It can show a slow worker only if the others do not wait for it."""
    totals = steady.steps.groupby("rank")[["samples", "length"]].sum()
    speeds = totals["samples"] / totals["length"]
    rank = largest(-speeds)
    usual = speeds.drop(rank).median()
    if steady.record.info.data.get("ranks_known", True) and speeds[rank] < 0.8 * usual:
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
