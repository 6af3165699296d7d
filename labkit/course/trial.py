"""One try of a student's answer, and what to tell the student if it goes wrong."""

import copy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

Answer = Callable[..., Any]  # a student's function

_LONGEST_SHOWN = 300  # characters of a value


class WrongAnswer(AssertionError):
    """It says what was tried, what was expected, what came instead, and where to look."""

    def _render_traceback_(self) -> list[str]:
        """A notebook shows this in place of the traceback, which would be all about the checker."""
        return str(self).splitlines()


@dataclass(frozen=True)
class Trial:
    tried: str  # in words, or as a call that the student can repeat

    @classmethod
    def of_call(cls, answer: Answer, **arguments: Any) -> "Trial":
        listed = ", ".join(f"{name}={shown(value)}" for name, value in arguments.items())
        return cls(f"{getattr(answer, '__name__', 'your function')}({listed})")

    def call(self, answer: Answer, *arguments: Any) -> Any:
        try:
            return answer(*arguments)
        except (NotImplementedError, WrongAnswer):
            raise
        except Exception as error:
            self.fail("a result", f"{type(error).__name__}: {error}", _where_it_was_raised(error))

    def expect_close(self, got: Any, expected: Any, hint: str, tolerance: float = 1e-6) -> None:
        """`expected` is a number or an array. The `tolerance` is a share of its largest value."""
        if got is None:
            hint = "Your function must end with a return. A call that works in place gives None."
            self.fail(shown(expected), "None", hint)
        if not is_close(got, expected, tolerance):
            self.fail(shown(expected), shown(got), hint)

    def fail(self, expected: str, got: str, hint: str) -> NoReturn:
        lines = ["Not right yet.", f"Tried:    {self.tried}", f"Expected: {expected}", f"Got:      {got}"]
        raise WrongAnswer("\n".join([*lines, f"Look:     {hint}"])) from None


def expect_result(
    answer: Answer, expected: Any, hint: str, tolerance: float = 1e-6, **arguments: Any
) -> None:
    """Call `answer` with these arguments, in their order, so that a student may rename them."""
    trial = Trial.of_call(answer, **arguments)
    got = trial.call(answer, *copy.deepcopy(list(arguments.values())))
    trial.expect_close(got, expected, hint, tolerance)


def is_close(got: Any, expected: Any, tolerance: float = 1e-6) -> bool:
    """
    >>> is_close([1, 2], [1, 2.0000001]), is_close(2, [2, 2]), is_close("2", 2), is_close(np.nan, 2)
    (True, False, False, False)
    """
    try:
        got = np.asarray(got)
    except ValueError:  # rows of different lengths
        return False
    expected = np.asarray(expected, float)
    if got.dtype.kind not in "iuf" or got.squeeze().shape != expected.squeeze().shape:
        return False
    allowed = tolerance * np.abs(expected).max(initial=0)
    return bool(np.all(np.abs(got.squeeze() - expected.squeeze()) <= allowed))


def shown(value: Any) -> str:
    """
    >>> shown(np.float64(1 / 3)), shown(np.array([0.5, 1 / 3])), shown([1, 2])
    ('0.333333', '[0.5, 0.3333]', '[1, 2]')
    """
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        value = value.astype(float).round(4)
    if isinstance(value, np.ndarray | np.integer):
        value = value.tolist()
    text = repr(value)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."


def _where_it_was_raised(error: Exception) -> str:
    _, *frames = traceback.extract_tb(error.__traceback__)  # the first is `Trial.call`
    if not frames:
        return "Keep the arguments that the exercise gave your function."
    student = frames[0]
    return f"At line {student.lineno} of your cell, in {student.name}: {student.line}"
