"""The course's names in one place."""

from labkit.course.exercises import exercise
from labkit.course.mysteries import _fault, mystery

__all__ = ["_fault", "exercise", "mystery"]
