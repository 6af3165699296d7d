"""What the driver asks between attempts at a job: whether there is to be another, and with what."""

from collections.abc import Sequence
from typing import Any

from labkit.errors import RunError
from labkit.runtime.events import Event
from labkit.runtime.execution import Change
from labkit.runtime.job import Job


class Attempts:
    """This one makes a single attempt, and adds what its workers return to `results`."""

    can_stop = False  # whether its ranks come to steps at which they can be asked to end

    def __init__(self, job: Job, results: list[Any]):
        self._job = job
        self._results = results

    def next_job(self, changes: Sequence[Change]) -> Job:
        """`changes` are all that the user has asked for so far."""
        return self._job

    def note(self, event: Event) -> None:
        """It is told of every event, once the record has it."""

    def check(self) -> None:
        """Raise `RunError` if the events so far show that this attempt cannot go on."""

    def replies(self) -> list[Change]:
        """What it has to tell the ranks, in answer to the events so far. Each is given once."""
        return []

    def returned(self, results: list[Any]) -> str | None:
        """The run's last status, or None for another attempt."""
        self._results.extend(results)
        return "finished"

    def failed(self, error: RunError) -> None:
        """Return for another attempt, or raise the run's error."""
        raise error

    def cut_off(self) -> None:
        """The run ends before its workers have returned."""
