"""Why a run cannot go on, in a form that crosses processes."""

import traceback
from dataclasses import dataclass, field

from labkit.comm.addresses import name_of, role_and_rank
from labkit.comm.work import current_lane
from labkit.errors import RunError
from labkit.runtime.frames import Frame, frames_of


class RankError(RunError):
    """A failure of one rank, which another attempt may get past."""

    lost = False  # it died or fell silent, and raised nothing
    exception = ""  # what it raised, with its message
    step: int | None = None  # at which it did
    last_seen: float | None = None  # on the run's clock, when it was last known to be at work
    on_purpose = False  # a `Fault` or the virtual cluster's `mtbf` was the cause


@dataclass
class Failure:
    """An exception on a rank."""

    address: int
    reason: str
    frames: list[Frame] = field(default_factory=list)
    secondary: bool = False  # most likely caused by another rank's failure, which is the one to report
    step: int | None = None

    @classmethod
    def of(cls, address: int, error: BaseException) -> "Failure":
        reason = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        return cls(address, reason, frames_of(error), step=current_lane().step)

    def error(self, workers: int) -> RankError:
        details = ""
        if self.frames:
            lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in self.frames])
            details = "".join(["Traceback (most recent call last):\n", *lines, self.reason])
        error = blame(self.address, workers, f"failed with {self.reason.splitlines()[0]}", details)
        error.lost = self.secondary
        error.exception = self.reason
        error.step = self.step
        return error


def blame(address: int, workers: int, what: str, details: str = "", lost: bool = False) -> RankError:
    """An error whose sentence starts with the rank at fault."""
    sentence = f"{name_of(address, workers).capitalize()} {what.rstrip('.')}."
    role, rank = role_and_rank(address, workers)
    error = RankError(sentence, role, rank, details)
    error.lost = lost
    return error
