"""The order in which one stage of a pipeline does its work.

A schedule is a generator of actions: ("forward" or "backward", micro-batch, chunk). Below, p is the number of
stages and m that of micro-batches. The bubble is the share of a step in which a stage has nothing to do.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple


class Action(NamedTuple):
    """In a schedule that has "weights" actions, "backward" gives only the gradient of the stage's input."""

    kind: str  # "forward", "backward" or "weights"
    micro_batch: int
    chunk: int = 0  # which of this stage's parts of the model


Schedule = Callable[..., Iterator[Action]]


def gpipe(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """All forward passes, and then all backward ones. Huang et al., "GPipe" (2019).

    The bubble is (p-1)/(m+p-1), and every stage holds the activations of all m micro-batches.
    """
    for kind in "forward", "backward":
        for number in range(micro_batches):
            yield Action(kind, number)


def one_forward_one_backward(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """Fill the pipeline, and then take turns. Narayanan et al., "PipeDream-2BW" (2021).

    The bubble is GPipe's, but a stage holds at most p micro-batches. With one stage, this is plain gradient
    accumulation.

    >>> " ".join(f"{action.kind[0]}{action.micro_batch}" for action in one_forward_one_backward(0, 2, 3))
    'f0 f1 b0 f2 b1 b2'
    """
    forwards = [Action("forward", number) for number in range(micro_batches)]
    backwards = [Action("backward", number) for number in range(micro_batches)]
    yield from _in_turns(forwards, backwards, head_start=stages - 1 - stage)


def interleaved(stage: int, stages: int, micro_batches: int, chunks: int) -> Iterator[Action]:
    """Each stage has v chunks of the model, and a micro-batch goes round the stages v times.

    The pipeline fills v times sooner, so the bubble is (p-1)/(vm+p-1), for v times the messages. m must be a
    multiple of p. Narayanan et al., "Efficient Large-Scale Language Model Training on GPU Clusters" (2021).
    """

    def rounds(kind: str, order: range) -> list[Action]:
        """p micro-batches go through each chunk in turn, and then the next p."""
        firsts = range(0, micro_batches, stages)
        return [
            Action(kind, first + each, chunk) for first in firsts for chunk in order for each in range(stages)
        ]

    head_start = 2 * (stages - 1 - stage) + (chunks - 1) * stages
    yield from _in_turns(
        rounds("forward", range(chunks)), rounds("backward", range(chunks)[::-1]), head_start
    )


def zero_bubble(stage: int, stages: int, micro_batches: int) -> Iterator[Action]:
    """1F1B, with the gradients of the weights put off, as no other stage waits for them.

    They fill the time at the end of a step, which leaves a third of 1F1B's idle time. This is ZB-H1 of Qi et
    al., "Zero Bubble Pipeline Parallelism" (2024). Their ZB-H2 has no bubble, but needs twice the memory, and
    lets steps overlap.
    """
    for action in one_forward_one_backward(stage, stages, micro_batches):
        yield action
        if action.kind == "backward" and action.micro_batch >= stage:
            yield Action("weights", action.micro_batch - stage)
    for number in range(max(micro_batches - stage, 0), micro_batches):
        yield Action("weights", number)


def _in_turns(forwards: list[Action], backwards: list[Action], head_start: int) -> Iterator[Action]:
    yield from forwards[:head_start]
    for done, backward in enumerate(backwards):
        if head_start + done < len(forwards):
            yield forwards[head_start + done]
        yield backward


SCHEDULES: dict[str, Schedule] = {
    "gpipe": gpipe,
    "1f1b": one_forward_one_backward,
    "interleaved": interleaved,
    "zero_bubble": zero_bubble,
}
