"""The phases of a step, as its GPU went through them.

The host only puts kernels in a queue, and may run far ahead. So each moment is named for what the GPU did:

- If a kernel or a copy ran, it has the phase in which the host launched that.
- If only a collective ran, it is `wait`: the GPU waits for its peers.
- If nothing ran while the host fetched a batch, it is `data`.
- Any other moment is `idle`: the GPU waits for its host to launch something.
"""

import math
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple

from labkit.errors import counted
from labkit.importers.chrome import Slice
from labkit.importers.imported import Step, Transfer
from labkit.importers.intervals import Interval, overlay, starting_between, subtract, union
from labkit.importers.pytorch.names import LAUNCHES, ON_GPU, is_collective_kernel
from labkit.importers.pytorch.transfers import transfer_of

_TURNAROUND = 5  # µs; the most that a GPU takes between two kernels that are both in its queue
_MOST_LOST = 0.1  # the share of a step's launches whose kernels the trace may lack


class _Kernel(NamedTuple):
    """A kernel or a copy that is no collective."""

    start: float
    end: float
    phase: str
    launched: float


@dataclass
class _Launched:
    """What the host gave the GPU to do in one step."""

    kernels: list[_Kernel] = field(default_factory=list)
    collectives: list[Transfer] = field(default_factory=list)


def move_to_gpu(steps: list[Step], slices: list[Slice], limits: list[str]) -> None:
    """Replace the steps' times and phases, which are the host's, with the GPU's."""
    launches = [piece for piece in slices if piece.category in LAUNCHES]
    on_any_gpu = [piece for piece in slices if piece.category in ON_GPU]
    incomplete = _steps_that_lack_kernels(steps, launches, on_any_gpu)

    launched, free_at = _deal_to_steps(_of_busiest_gpu(on_any_gpu, limits), launches, steps)
    for step, work in zip(steps, launched, strict=True):
        on_host = [transfer for transfer in step.comm if not transfer.launches_kernel]
        step.comm = sorted(on_host + work.collectives)
        step.start = max(step.start, free_at)
        step.end = max(step.start, step.end, *(part.end for part in work.kernels + work.collectives))
        step.main = _phases(step, work.kernels) if work.kernels else []
        free_at = step.end

    limits.append("Phases show when the GPU ran their kernels, not when the host launched them.")
    if len(incomplete) == len(steps):
        limits.append(
            "A trace lacks many kernels that its host launched, so the GPU seems idler than it was."
        )
    elif incomplete:
        limits.append(f"Left out {counted(len(incomplete), 'step')} whose kernels are not all in the trace.")
        for step in incomplete:
            step.main = []


def _steps_that_lack_kernels(steps: list[Step], launches: list[Slice], on_gpu: list[Slice]) -> list[Step]:
    """The profiler drops kernels when its buffers are full, and those that run after it has stopped."""
    recorded = {piece.correlation for piece in on_gpu}
    of_kernels = [launch for launch in launches if "LaunchKernel" in launch.name]
    incomplete = []
    for step in steps:
        own = starting_between(of_kernels, step.start, step.end)
        lost = sum(launch.correlation not in recorded for launch in own)
        if lost > _MOST_LOST * len(own):
            incomplete.append(step)
    return incomplete


def _of_busiest_gpu(on_any_gpu: list[Slice], limits: list[str]) -> list[Slice]:
    """One process can drive several GPUs. Taken together, they would hide each other's idle time."""
    counts: Counter[Any] = Counter(piece.thread[0] for piece in on_any_gpu if piece.category == "kernel")
    if len(counts) == 1:
        return on_any_gpu
    limits.append(f"A process drove {len(counts)} GPUs, and only the one with most kernels is shown.")
    ((busiest, _),) = counts.most_common(1)
    return [piece for piece in on_any_gpu if piece.thread[0] == busiest]


def _deal_to_steps(
    on_gpu: list[Slice], launches: list[Slice], steps: list[Step]
) -> tuple[list[_Launched], float]:
    """What each step launched, and when the GPU finished all that was launched before the first."""
    launch_times = {launch.correlation: launch.start for launch in launches if launch.correlation is not None}
    starts = [step.start for step in steps]
    by_step = [_Launched() for _ in steps]
    free_at = -math.inf
    launched = -math.inf
    for piece in on_gpu:
        if not launch_times:
            launched = piece.start
        elif piece.correlation in launch_times:  # or else it goes with the one before
            launched = launch_times[piece.correlation]
        index = bisect_right(starts, launched) - 1
        if index < 0:
            free_at = max(free_at, piece.end)
            continue
        step = steps[index]
        if launched >= step.end or not step.main:
            continue
        if is_collective_kernel(piece.name):
            by_step[index].collectives.append(_collective(piece, step, launched))
        else:
            by_step[index].kernels.append(
                _Kernel(piece.start, piece.end, _phase_of(piece, step, launched), launched)
            )
    return by_step, free_at


def _phase_of(kernel: Slice, step: Step, launched: float) -> str:
    """The phase that the host had last begun when it launched the kernel."""
    if "HtoD" in kernel.name:
        return "copy"
    index = bisect_right(step.main, launched, key=attrgetter("start")) - 1
    phase = step.main[max(index, 0)].phase
    return "forward" if phase == "data" else phase  # a GPU that prepares a batch is not waiting for it


def _collective(kernel: Slice, step: Step, launched: float) -> Transfer:
    """The kernel gives the times. The host's call gives the collective, as a kernel's name may be generic."""
    transfer = transfer_of(kernel)
    for call in step.comm:
        if call.launches_kernel and call.start <= launched <= call.end:
            return transfer._replace(phase=call.phase, bytes=max(call.bytes, transfer.bytes))
    return transfer


def _phases(step: Step, kernels: list[_Kernel]) -> list[Interval]:
    idle = [Interval(step.start, step.end, "idle")]
    loading = [span for span in step.main if span.phase == "data"]
    waiting = subtract(union(step.comm, "wait"), kernels)
    return step.clip(overlay(idle, loading, _working(kernels), waiting))


def _working(kernels: list[_Kernel]) -> list[Interval]:
    """The kernels, in one lane. Where two streams overlap, the kernel that started first has the time."""
    lane: list[Interval] = []
    free_at = -math.inf
    for start, end, phase, launched in kernels:
        if end <= free_at:
            continue
        was_queued = launched <= free_at and start - free_at <= _TURNAROUND
        if was_queued or start < free_at:  # a quicker host would not have closed the gap
            start = free_at
        if start == free_at and phase == lane[-1].phase:
            start = lane.pop().start
        lane.append(Interval(start, end, phase))
        free_at = end
    return lane
