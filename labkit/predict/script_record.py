"""From a script's record to the steps that its ranks took, with their real buckets and collectives."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from labkit.analysis.steady import SteadyState
from labkit.errors import ConfigError
from labkit.predict.script_steps import Compute, Start, Step, Wait

_MOST_STEPS = 24
SMALL = 1 << 16  # bytes; a collective of this size takes only its latency


def latest_steps(steady: SteadyState, calls: pd.DataFrame) -> list[list[Step]]:
    """By rank, the same run of consecutive steps."""
    workers = len(steady.hosts["worker"])
    by_all = steady.steps.groupby("step")["rank"].nunique() == workers
    numbers = by_all.index[by_all][-_MOST_STEPS:]
    if numbers.empty:
        raise ConfigError("what_if replays steps that every rank has taken, and this script has none.")
    calls_by_step = dict(list(calls[calls["step"].isin(numbers)].groupby(["rank", "step"])))
    main_spans = steady.spans[steady.spans["lane"] == "main"]
    spans_by_row = dict(list(main_spans.groupby("row")))

    steps: list[list[Step]] = [[] for _ in range(workers)]
    row: Any
    for row in steady.steps[steady.steps["step"].isin(numbers)].itertuples():
        own_calls = calls_by_step.get((row.rank, row.step), calls.head(0))
        own_spans = spans_by_row.get(row.Index, main_spans.head(0))
        steps[row.rank].append(Step(_actions(row.start, row.end, own_spans, own_calls), row.samples))
    _check_calls_meet(steps)
    return steps


def _actions(
    start: float, end: float, spans: pd.DataFrame, calls: pd.DataFrame
) -> list[Compute | Start | Wait]:
    """The work between one call or wait and the next. The waits' lengths are what a replay works out."""
    moments: list[tuple[float, Start | Wait | None]] = [(end, None)]
    call: Any
    for number, call in enumerate(calls.itertuples()):
        if call.name == "recv" and call.peer < 0:
            raise ConfigError(
                "what_if cannot replay this script, as it receives from whichever rank is first."
            )
        is_awaited = call.waited < end
        group = tuple(map(int, call.group.split()))
        moments.append((call.called, Start(call.name, call.bytes, group, call.peer, is_awaited)))
        if is_awaited:
            moments.append((max(call.waited, call.called), Wait(number)))
    moments.sort(key=lambda moment: moment[0])

    phases = _all_phases(start, end, spans)
    actions: list[Compute | Start | Wait] = [Compute("data", 0.0)]  # where a straggler's delay can go
    since = start
    for time, action in moments:
        for phase, phase_start, phase_end in phases:
            seconds = min(phase_end, time) - max(phase_start, since)
            if seconds > 0 and phase != "wait":
                actions.append(Compute(phase, seconds))
        if action is not None:
            actions.append(action)
        since = max(since, time)
    return actions


def _all_phases(start: float, end: float, spans: pd.DataFrame) -> list[tuple[str, float, float]]:
    """The spans, with `other` in the gaps between them."""
    phases = []
    span: Any
    for span in spans.sort_values("start").itertuples():
        phases += [("other", start, span.start), (span.phase, span.start, span.end)]
        start = span.end
    return [*phases, ("other", start, end)]


def _check_calls_meet(steps: list[list[Step]]) -> None:
    """In each step, all ranks of a group must have made the same calls, or a replay would hang."""
    for of_all_ranks in zip(*steps, strict=True):
        made: dict[tuple[Any, ...], dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for rank, step in enumerate(of_all_ranks):
            for call in (action for action in step.actions if isinstance(action, Start)):
                group = call.group or tuple(range(len(steps)))
                if call.name in ("send", "recv"):
                    ends = (rank, group[call.peer]) if call.name == "send" else (group[call.peer], rank)
                    made[ends, group][rank].append("message")
                else:
                    made[group, None][rank].append((call.name, call.name == "alltoall" or call.nbytes))
        for (members, _), by_rank in made.items():
            if any(by_rank[rank] != by_rank[members[0]] for rank in members):
                raise ConfigError(
                    "what_if cannot replay this script, as its ranks make matching calls in different steps."
                )


def latency(steady: SteadyState) -> float:
    """Of one message, from the small collectives that waited for nobody. 0 if there were none."""
    transfers = steady.transfers[steady.transfers["row"] >= 0]
    is_message = transfers["phase"].isin(["send", "recv"])
    small = transfers[(transfers["bytes"] < SMALL) & ~is_message]
    if small.empty:
        return 0.0
    hops = np.where(small["phase"] == "allreduce", 2, 1) * max(len(steady.ranks) - 1, 1)
    # The last rank to arrive has the shortest time, and is one of several.
    return float(np.quantile(small["seconds"] / hops, 0.5 / len(steady.ranks)))
