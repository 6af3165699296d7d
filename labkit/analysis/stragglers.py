"""Finding a worker that is slow step after step, as opposed to one that was unlucky, or is only waiting.

Every synchronous worker's step takes the same time, so step times show nothing. What differs is how much
of the step each spends on its own work: the straggler has the most, and so waits the least.
"""

import math

import numpy as np
import pandas as pd

from labkit.analysis import evidence
from labkit.analysis.finding import WORTH_SAYING, Finding, about, gain
from labkit.analysis.intervals import Intervals
from labkit.analysis.steady import SteadyState, largest
from labkit.analysis.summary import duration

_CERTAIN = 4.0  # standard errors by which a rank must stand out
_PASSES = ("forward", "backward")
_OCCASIONAL = ("validate", "checkpoint")  # they come once in many steps by design, and not by chance


def own_work(steady: SteadyState) -> pd.DataFrame:
    """Like `steady.phases` without the wait, but with all of `update`: a late one delays others too."""
    spans, work = steady.spans, steady.phases.drop(columns="wait")
    updates = spans[(spans["phase"] == "update") & (spans["row"] >= 0)]
    return work.assign(update=np.bincount(updates["row"], updates["seconds"], len(work)))


def excess(work: pd.DataFrame) -> pd.DataFrame:
    """By how many seconds each rank's mean in each phase exceeds the median of the other ranks'."""
    means = work.groupby("rank").mean()
    values = means.to_numpy()
    return means - np.array([np.median(np.delete(values, row, 0), axis=0) for row in range(len(values))])


def straggler(steady: SteadyState) -> Finding | None:
    if len(steady.ranks) < 2:
        return None
    work = own_work(steady)
    over = excess(work)
    rank = largest(over.sum(axis=1))
    # Only phases in which it certainly stands out count, so that noise in the others adds nothing.
    slow = {phase: over[phase][rank] for phase in work if _stands_out(work[phase], rank, phase)}
    if _stands_out(work.sum(axis=1), rank) and sum(slow.values()) < 0.8 * over.sum(axis=1)[rank]:
        slow = {phase: over[phase][rank] for phase in work}
    if not slow:
        return None
    phase = str(max(slow, key=slow.__getitem__))
    speedup, theirs = _speedup(steady, rank, sum(slow.values())), work[phase][rank].mean()
    if speedup < WORTH_SAYING:
        return None
    arrivals = evidence.arrivals(steady)
    lead = f"is last in {arrivals['last'][rank]:.0%} of steps" if len(arrivals) else "is the slowest"
    sentence = (
        f"Rank {rank} {lead}; its {phase} phase takes {duration(theirs)} against "
        f"{duration(max(theirs - slow[phase], 0))} elsewhere; fixing that gives {about(speedup)}."
    )
    notes = _circumstances(steady, rank, phase, over.loc[rank] / work.loc[rank].mean())  # type: ignore[arg-type]
    others = over.sum(axis=1).drop(rank)
    return Finding("straggler", speedup, sentence, rank, phase, notes + _also_slow(steady, work, others))


def jitter(steady: SteadyState) -> str | None:
    """What it costs to wait, each step, for whoever happens to be slowest."""
    if not steady.in_step or len(steady.ranks) < 2:
        return None
    busy = steady.busy
    cost = gain(steady.step, busy.max(axis=1).mean() - busy.mean().mean())
    if cost < 1.05:
        return None
    return (
        "No rank is persistently slow, but every step waits for whichever happens to be last. "
        f"Without that jitter the gain would be {about(cost)}."
    )


def _stands_out(seconds: pd.Series, rank: int, phase: object = None) -> bool:
    """Welch's test of a rank's steps against everyone else's."""
    theirs, others = seconds[rank], seconds.drop(rank)
    gap = theirs.mean() - others.mean()
    if phase in _OCCASIONAL or len(theirs) < 2:
        return bool(gap > 0.5 * theirs.mean() > 0)
    certain = _CERTAIN * (1 + 2 / len(theirs))  # the spread of a few steps is itself uncertain
    error = math.hypot(*(part.std() / math.sqrt(len(part)) for part in (theirs, others)))
    return bool(gap > max(certain * error, 1e-9))


def _speedup(steady: SteadyState, rank: int, saving: float) -> float:
    lengths, busy = steady.lengths, steady.busy
    if steady.asynchronous:  # the others never waited, so only this worker's share of the samples grows
        quicker = lengths.copy()
        quicker[rank] = max(lengths[rank] - saving, lengths.drop(rank).min())
        return float((1 / quicker).sum() / (1 / lengths).sum())
    busy = busy if steady.in_step else busy.mean().to_frame().T
    mended = busy.copy()
    mended[rank] -= saving
    saved = busy.max(axis=1).mean() - mended.max(axis=1).mean()
    if (hidden := saving - (busy[rank].mean() - busy.drop(columns=rank).mean().median())) > 0:
        saved += min(hidden, steady.exposed)  # a late update on its side lane held up its next collective
    # Its transfers, which waited for nobody, would take as long as ever.
    moving = Intervals.of(steady.transfers[steady.transfers["rank"] == rank]).total
    return gain(steady.step, min(saved, steady.step - steady.per_step(moving)))


def _circumstances(steady: SteadyState, rank: int, phase: str, shares: pd.Series) -> list[str]:
    """`shares` is the part of each of the rank's phases that the other ranks do not spend."""
    info, notes = steady.record.info, []
    if (homes := info.processes) and homes["worker"][rank] in homes["server"]:
        server = homes["server"].index(homes["worker"][rank])
        notes.append(f"It shares its process with server {server}; try colocate=False.")
    samples = steady.steps.groupby("rank")["samples"].mean()
    if samples[rank] > 1.05 * (usual := samples.drop(rank).median()):
        notes.append(f"It does extra work: {samples[rank]:.3g} samples a step against {usual:.3g}.")
    elif shares[phase] > 0.999 and phase in _OCCASIONAL:
        notes.append(f"It does extra work: no other rank has a {phase} phase.")
    elif phase in _PASSES and min(shares.get(each, 0) for each in _PASSES) > 0.15:
        notes.append("Its forward and backward passes are both slow, as on a slower machine.")
    if steady.asynchronous:
        notes.append("Nobody waits for it, but each worker has a fixed share, so the run ends when it does.")
    elif not info.source:
        notes.append("The other ranks' long waits are for this one.")
    if not info.source:
        notes.append(
            "To tell the rank from its machine, rerun with another rank_order, and compare the runs."
        )
    return notes


def _also_slow(steady: SteadyState, work: pd.DataFrame, over: pd.Series) -> list[str]:
    totals = work.sum(axis=1)
    totals = totals[totals.index.get_level_values("rank").isin(over.index)]
    suspects = over.index[(over > 0.1 * steady.step) & (len(over) > 1)]
    ranks = [str(rank) for rank in suspects if _stands_out(totals, rank)]
    return [f"Also slow, and limiting that gain: rank {', '.join(ranks)}."] if ranks else []
