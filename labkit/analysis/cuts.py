"""What cutting a model costs: a bubble, an uneven stage, and the collectives of sharding and of tensors."""

import math
from collections import Counter

import pandas as pd

from labkit.analysis.finding import LONG_WAIT, Finding, about, gain
from labkit.analysis.layouts import TransformerStages
from labkit.analysis.stages import StageTimes, bubble_share, effective_micro_batches
from labkit.analysis.steady import SteadyState, largest
from labkit.analysis.summary import duration
from labkit.errors import counted

_WORTH_A_NOTE = 0.01  # of a step
_LEAST_SPEEDUP = 1.1  # from making the stages equal
_SMALL_BUBBLE = 0.1  # of a step; what the advice aims for
_MORE_THAN_EXPECTED = 0.05  # of a step; idle time beyond the schedule's own that needs explaining
_UNEXPLAINED = 1.25  # a stage's time, over the most that its layers could take


def findings(steady: SteadyState, straggler: Finding | None) -> list[Finding | None]:
    times = StageTimes(steady)
    found = [_tensor_parallel(steady, times), _sharding(steady, times)]
    if steady.layout.pipeline > 1:
        other_idling = [_stage_links(steady, times), _uneven_stage(steady, times, straggler)]
        is_only_cause = not any([straggler, *found, *other_idling])
        found += [_bubble(steady, times, is_only_cause), *other_idling]
    return found


def small_costs(steady: SteadyState) -> list[str]:
    """Notes for a run in which none of these is large enough to be the verdict."""
    times = StageTimes(steady)
    notes = []
    if steady.layout.pipeline > 1:
        notes.append(f"The bubble takes {times.idle.mean() / steady.step:.0%} of a step; {_formula(steady)}.")
    waits = times.waits.mean() / steady.step
    if waits["tensor"] >= _WORTH_A_NOTE:
        where = "across hosts" if _hosts_a_tensor_group(steady) > 1 else "within a host"
        notes.append(f"Tensor parallelism's collectives, {where}, take {waits['tensor']:.0%} of a step.")
    if (sharding := waits["allgather"] + waits["reduce_scatter"]) >= _WORTH_A_NOTE:
        notes.append(f"Sharding's allgathers and reduce-scatters are exposed for {sharding:.0%} of a step.")
    return notes


def _bubble(steady: SteadyState, times: StageTimes, is_only_cause: bool) -> Finding | None:
    """Even the busiest stage stands idle, while the pipeline fills and drains.

    The others' further idle time counts too, unless another finding explains it.
    """
    saving = times.idle[times.busiest] - times.on_links
    idle = times.idle.mean() - times.on_links if is_only_cause else 0
    if max(saving, idle) < LONG_WAIT * steady.step:
        return None
    speedup = gain(steady.step, saving)
    share = times.idle.mean() / steady.step
    sentence = (
        f"Stages stand idle for {share:.0%} of a {duration(steady.step)} step, in the pipeline's bubble; "
        f"{_formula(steady)}; with no bubble the gain is {about(speedup)}."
    )
    notes = [_bubble_remedy(steady)]
    if share > bubble_share(steady.layout.pipeline, effective_micro_batches(steady)) + _MORE_THAN_EXPECTED:
        notes.append("The formula is for equal stages, instant transfers and a schedule that wastes no time.")
    return Finding("bubble", speedup, sentence, phase="wait", notes=notes)


def _formula(steady: SteadyState) -> str:
    settings = steady.record.info.settings
    stages, micro_batches = steady.layout.pipeline, settings["accumulate"]
    words = (
        f"with p = {stages} stages and m = {micro_batches} micro-batch{'es' if micro_batches > 1 else ''}, "
        f"(p-1)/(m+p-1) is {bubble_share(stages, micro_batches):.0%}"
    )
    if (effective := effective_micro_batches(steady)) > micro_batches:
        words += (
            f", which this schedule should cut to (p-1)/({effective // micro_batches}m+p-1), "
            f"or {bubble_share(stages, effective):.0%}"
        )
    return words


def _bubble_remedy(steady: SteadyState) -> str:
    settings = steady.record.info.settings
    stages, micro_batches = steady.layout.pipeline, settings["accumulate"]
    needed = (stages - 1) * (1 / _SMALL_BUBBLE - 1) * micro_batches / effective_micro_batches(steady)
    enough = stages * math.ceil(needed / stages)  # interleaving needs a multiple of the stages
    if enough <= micro_batches:
        return "There are enough micro-batches, so look at the schedule's order, and at the timeline."
    remedy = (
        f"Use more micro-batches: accumulate={enough} should bring the bubble down to {_SMALL_BUBBLE:.0%}."
    )
    if effective_micro_batches(steady) == micro_batches:
        return f'{remedy} Or try fewer stages, or schedule="interleaved" or "zero_bubble".'
    return f"{remedy} Or try fewer stages."


def _uneven_stage(steady: SteadyState, times: StageTimes, straggler: Finding | None) -> Finding | None:
    """One stage has more to do than the others. Its quickest worker speaks for it, so no straggler can."""
    passes = steady.phases.reindex(columns=["forward", "backward"]).sum(axis=1).groupby("rank").mean()
    work = passes.groupby(steady.stage_of).min()
    stage = largest(work)
    speedup = gain(steady.step, times.saving_from(times.loads - work + work.mean()))
    is_the_straggler = straggler and straggler.stage == stage and len(steady.stages[stage]) == 1
    if speedup < _LEAST_SPEEDUP or is_the_straggler:
        return None
    reason, remedy = _why_uneven(steady, work, stage)
    sentence = (
        f"Stage {stage} computes for {duration(work[stage])} a step against "
        f"{duration(work.drop(stage).median())} elsewhere, {reason}; equal stages give {about(speedup)}."
    )
    return Finding("uneven_stage", speedup, sentence, stage=stage, notes=[remedy])


def _why_uneven(steady: SteadyState, work: pd.Series, stage: int) -> tuple[str, str]:
    """The reason, as part of a sentence, and what to do about it."""
    if not steady.record.info.transformer:
        return (
            "because its layers cost more or its machine is slower",
            "Try balance_stages=True, or another pipeline_parallel.",
        )
    stages = TransformerStages(steady.record.info)
    others = work.drop(stage)
    at_most = pd.Series(
        [others[other] * stages.most_ratio("forward", stage, other) for other in others.index]
    )
    layers, fewest = stages.layers[stage], min(stages.layers)
    reasons, remedies = [], []
    if layers > fewest:
        reasons.append(f"{layers} layers where another has {fewest}")
        remedies.append(f"Choose a number of stages that divides the {sum(stages.layers)} layers.")
    if stage == len(stages.layers) - 1:
        reasons.append(f"the head, which has the FLOPs of {stages.head_in_layers:.2g} layers")
        remedies.append(
            "balance_stages=True gives its stage fewer layers. With fewer stages the head is a smaller part "
            "of its own, and tensor_parallel splits it."
        )
    if not reasons or work[stage] > _UNEXPLAINED * at_most.median():
        return (
            "which is more than its layers explain",
            "Its machines may be slower: rerun with another rank_order.",
        )
    return f"because it has {', and '.join(reasons)}", " ".join(remedies)


def _stage_links(steady: SteadyState, times: StageTimes) -> Finding | None:
    """It looks like a bubble, but the stages are waiting for the network."""
    if times.on_links < LONG_WAIT * steady.step:
        return None
    speedup = gain(steady.step, times.on_links)
    if times.summing_tied > times.on_links / 2:
        what, phase = "the first and the last to sum the gradients of their tied embedding", "allreduce"
    else:
        what, phase = "activations and their gradients to travel between them", "send"
    sentence = (
        f"Beyond the bubble, stages wait {duration(times.on_links)} of a {duration(steady.step)} step for "
        f"{what}; hiding that gives {about(speedup)}."
    )
    return Finding("communication", speedup, sentence, phase=phase)


def _tensor_parallel(steady: SteadyState, times: StageTimes) -> Finding | None:
    """The next product needs each of these collectives, so none can be hidden."""
    waits = times.waits["tensor"]
    saving = times.saving_from(times.loads - waits)
    if saving < LONG_WAIT * steady.step:
        return None
    speedup = gain(steady.step, saving)
    settings = steady.record.info.settings
    if (hosts := _hosts_a_tensor_group(steady)) > 1:
        where = f"which cross the network, as a group of {steady.layout.tensor} lies on {hosts} hosts"
        most = max(Counter(steady.hosts["worker"]).values())
        remedy = (
            "Keep each group within a host: use a tensor_parallel that divides a host's "
            f"{counted(most, 'worker')}, "
            'and pipeline_parallel or kvstore="fsdp" across hosts.'
        )
        if most == 1:
            remedy = 'Each host has one worker, so use pipeline_parallel or kvstore="fsdp" instead.'
    else:
        where = "though each group is within a host"
        remedy = "Use a smaller tensor_parallel: each worker then computes more between two collectives."
    sentence = (
        f"Workers wait {duration(waits[times.busiest])} of a {duration(steady.step)} step for the "
        f"collectives of tensor parallelism, {where}; without that wait the gain is {about(speedup)}."
    )
    phase = "reduce_scatter" if settings["sequence_parallel"] else "allreduce"
    return Finding("tensor_parallel", speedup, sentence, phase=phase, notes=[remedy])


def _hosts_a_tensor_group(steady: SteadyState) -> int:
    """Of the group that is spread most widely."""
    hosts, size = steady.hosts["worker"], steady.layout.tensor
    return max(len(set(hosts[first : first + size])) for first in range(0, len(hosts), size))


def _sharding(steady: SteadyState, times: StageTimes) -> Finding | None:
    """Gathering a layer, or summing its gradients, takes longer than its neighbour takes to compute."""
    waits = times.waits[["allgather", "reduce_scatter"]]
    saving = times.saving_from(times.loads - waits.sum(axis=1))
    if saving < LONG_WAIT * steady.step:
        return None
    speedup = gain(steady.step, saving)
    gathering, reducing = waits["allgather"][times.busiest], waits["reduce_scatter"][times.busiest]
    sentence = (
        f"In a {duration(steady.step)} step, workers wait {duration(gathering)} for allgathers of sharded "
        f"weights and {duration(reducing)} for reduce-scatters of their gradients; "
        f"hiding those gives {about(speedup)}."
    )
    phase = "allgather" if gathering >= reducing else "reduce_scatter"
    return Finding("sharding", speedup, sentence, phase=phase, notes=_sharding_remedies(steady))


def _sharding_remedies(steady: SteadyState) -> list[str]:
    settings = steady.record.info.settings
    notes = [] if settings["overlap"] else ["With overlap=False, no layer travels while another computes."]
    notes.append("A larger batch_size gives each transfer more computing to hide behind.")
    group = steady.layout.along("data", 0)[: settings["shard_size"]]
    hosts = [steady.hosts["worker"][rank] for rank in group]
    if 1 < (on_one_host := hosts.count(hosts[0])) < len(hosts):
        notes.append(f"If memory allows, shard_size={on_one_host} keeps these transfers within a host.")
    if settings["kvstore"] == "fsdp":
        notes.append('If memory allows, kvstore="zero2" gathers the weights only once a step.')
    return notes
