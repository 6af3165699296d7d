"""Why a run cannot go on, in a form that crosses processes."""

import traceback
from dataclasses import dataclass, field

from labkit.comm.addresses import name_of, role_and_rank
from labkit.errors import RunError
from labkit.runtime.frames import Frame, frames_of


@dataclass
class Failure:
    """An exception on a rank."""

    address: int
    reason: str
    frames: list[Frame] = field(default_factory=list)
    secondary: bool = False  # most likely caused by another rank's failure, which is the one to report

    @classmethod
    def of(cls, address: int, error: BaseException) -> "Failure":
        reason = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        return cls(address, reason, frames_of(error))

    def error(self, workers: int) -> RunError:
        details = ""
        if self.frames:
            lines = traceback.format_list([traceback.FrameSummary(*frame) for frame in self.frames])
            details = "".join(["Traceback (most recent call last):\n", *lines, self.reason])
        return blame(self.address, workers, f"failed with {self.reason.splitlines()[0]}", details)


def blame(address: int, workers: int, what: str, details: str = "") -> RunError:
    """An error whose sentence starts with the rank at fault."""
    sentence = f"{name_of(address, workers).capitalize()} {what.rstrip('.')}."
    role, rank = role_and_rank(address, workers)
    return RunError(sentence, role, rank, details)
