"""A pipeline's schedule, against a time and a memory target: lesson 12."""

from collections.abc import Iterator
from itertools import count, product
from typing import Any

from numpy.random import Generator

from labkit.course.trial import Answer, Trial, expect_result
from labkit.errors import ConfigError
from labkit.parallel.schedules import Action
from labkit.parallel.timetable import actions_of, check_for_deadlock, most_in_flight

_TICKS = {"forward": 1, "backward": 2}
_PRIMES = (37, 43, 61, 79, 97, 131, 173, 211, 307)  # in thousandths; no bubble is exactly one of these


def one_forward_one_backward(rng: Generator, answer: Answer) -> None:
    """Small cases come first, as they can be drawn on paper."""
    small = product((2, 3, 4, 1), range(1, 9))
    large = [(int(rng.integers(5, 13)), int(rng.integers(1, 40))) for _ in range(6)]
    for stages, micro_batches in [*small, *large]:
        trial = Trial(f"stages={stages} and micro_batches={micro_batches}")
        by_stage = _timetable(trial, answer, stages, micro_batches)

        for stage, actions in enumerate(by_stage):
            if (held := most_in_flight(actions)) > stages - stage:
                expected = f"stage {stage} to hold at most {stages - stage} of the micro-batches at a time"
                hint = "Only a backward pass frees a micro-batch. Start those sooner, and then take turns."
                trial.fail(expected, f"{held}, with the order {_in_letters(actions)}", hint)

        goal = (micro_batches + stages - 1) * sum(_TICKS.values())
        if (ticks := _length_of_step(by_stage)) > goal:
            hint = (
                "While a micro-batch goes to the last stage and back, an early stage can start further ones."
            )
            got = f"{ticks} ticks, and stage 0 has the order {_in_letters(by_stage[0])}"
            trial.fail(f"a step of {goal} ticks, as with GPipe", got, hint)


def _timetable(trial: Trial, answer: Answer, stages: int, micro_batches: int) -> list[list[Action]]:
    def schedule(*where: int) -> Iterator[Any]:
        yield from answer(*where[:3])

    try:
        by_stage = [actions_of(schedule, stage, stages, micro_batches, chunks=1) for stage in range(stages)]
        check_for_deadlock(by_stage, chunks=1)
    except ConfigError as error:
        expected = "one forward and one backward pass of each micro-batch, in an order that can be followed"
        hint = "Print list(your_schedule(stage, stages, micro_batches)) for each stage of this case."
        trial.fail(expected, str(error).removeprefix("schedule: "), hint)
    if any(action.kind not in _TICKS for actions in by_stage for action in actions):
        hint = "That is the idea of zero_bubble. 1F1B leaves the backward pass whole."
        trial.fail("only 'forward' and 'backward' actions", "'weights' actions", hint)
    return by_stage


def _length_of_step(by_stage: list[list[Action]]) -> int:
    """Each pass starts once its stage is free, and its input has been made. There must be no deadlock."""
    ends: dict[tuple[int, Action], int] = {}
    free_at = [0] * len(by_stage)
    to_do = [list(actions) for actions in by_stage]
    while any(to_do):
        for stage, actions in enumerate(to_do):
            if not actions:
                continue
            action = actions[0]
            source = stage - 1 if action.kind == "forward" else stage + 1
            ready_at = ends.get((source, action)) if 0 <= source < len(by_stage) else 0
            if ready_at is not None:
                free_at[stage] = max(free_at[stage], ready_at) + _TICKS[action.kind]
                ends[stage, actions.pop(0)] = free_at[stage]
    return max(free_at)


def _in_letters(actions: list[Action]) -> str:
    return " ".join(f"{action.kind[0].upper()}{action.micro_batch}" for action in actions)


def fewest_micro_batches(rng: Generator, answer: Answer) -> None:
    for stages in 2, *(int(each) for each in rng.integers(3, 17, 7)), 1:
        bubble = int(rng.choice(_PRIMES)) / 1000
        fewest = next(m for m in count(1) if (stages - 1) / (m + stages - 1) <= bubble)
        hint = (
            "The bubble is (p - 1) / (m + p - 1). Find the least whole m, from 1 up, that keeps it so small."
        )
        expect_result(answer, fewest, hint, stages=stages, bubble=bubble)
