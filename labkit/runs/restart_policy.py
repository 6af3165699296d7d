"""Whether a failure is worth another attempt."""

import re

from labkit.comm.context import InjectedFault
from labkit.errors import RunError, counted
from labkit.runtime.failure import RankError

_MOST_IN_VAIN = 100  # failures in a row with no step kept between them
_MOST_UNWITNESSED = 3  # the same, if the step at which they strike is not known


class RestartPolicy:
    def __init__(self, restarts: int):
        self._restarts = restarts
        self._used = 0
        self._seen: set[object] = set()  # what has gone wrong, and at which step
        self._in_vain = 0
        self._last_kept = -1

    @property
    def may_restart(self) -> bool:
        return self._used < self._restarts

    def use_restart(self, error: RankError, step: int | None, kept: int) -> None:
        """Raise the run's error if there is to be none.

        `step` is where the failure struck, if that is known, and `kept` where the next group would begin.
        """
        if self._restarts == 0:
            raise error
        if self._repeats(error, step):
            raise explained(
                error,
                f"It happened again at step {max(step or 0, 0)} after a restart, so the cause is in the "
                "run's code, data or settings.",
            )
        if not self.may_restart:
            raise explained(error, f"The run has used up its {counted(self._restarts, 'restart')}.")

        self._in_vain = self._in_vain + 1 if kept == self._last_kept else 1
        self._last_kept = kept
        is_unwitnessed = step is None and not error.on_purpose
        if is_unwitnessed and self._in_vain >= _MOST_UNWITNESSED:
            raise explained(
                error,
                f"That is {self._in_vain} failures in a row with no step kept after step {kept}, and no "
                "worker was left to tell more. The cause is likely in the run's code, data or settings.",
            )
        if self._in_vain == _MOST_IN_VAIN:
            raise explained(
                error,
                f"That is {_MOST_IN_VAIN} failures in a row at step {kept}: they come faster than the run "
                "can take a step and save it.",
            )
        self._used += 1

    def _repeats(self, error: RankError, step: int | None) -> bool:
        if step is None or error.on_purpose or error.exception.startswith(InjectedFault.__name__):
            return False
        # Several ranks may raise one error, and any can be the first to report it, with its own numbers.
        what = (error.role, error.rank) if error.lost else re.sub(r"0x\w+|\d+", "", error.exception)
        has_happened = (what, step) in self._seen
        self._seen.add((what, step))
        return has_happened


def explained(error: RunError, more: str) -> RunError:
    return RunError(f"{error.summary} {more}", error.role, error.rank, error.traceback)
