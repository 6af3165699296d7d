"""A script's row of the timeline. At any moment the script is in one phase, while transfers run beside it."""

import time
from collections import deque
from collections.abc import Sequence

from labkit.pytorch.script.link import Link
from labkit.pytorch.script.marks import Mark, Marks
from labkit.pytorch.script.rows import AFTER_FORWARD, Period, Switch, Transfer, rows_of
from labkit.pytorch.script.steering import Steering


class Phases:
    """It also slows a straggler's. Only the script's main line of work may call it."""

    def __init__(self, link: Link, steering: Steering):
        self.marks = Marks(link.time)
        self.switches = [Switch(link.time(), "other")]  # since the last period ended
        self.transfers: list[Transfer] = []
        self._link = link
        self._steering = steering
        self._unwritten: deque[Period] = deque()
        self._delayed_in: dict[str, int] = {}  # the latest step, by phase
        self._stretched_until = link.time()

    @property
    def current(self) -> str:
        return self.switches[-1].phase

    def enter(self, phase: str) -> Mark:
        self.stretch(self.current)
        mark = self.marks.now()
        self.switches.append(Switch(mark, phase))
        self.delay(phase)
        return mark

    def rename(self, phase: str) -> None:
        """The present phase has turned out to be this one."""
        self.switches[-1] = self.switches[-1]._replace(phase=phase)

    def add_wait(self, since: Mark, transfers: Sequence[Transfer]) -> None:
        """The script has been waiting for these, and has then copied their results."""
        self.switches += [Switch(since, "wait"), Switch(since, "copy", after=transfers)]

    def delay(self, phase: str) -> None:
        slowdown = self._steering.slowdowns.get(phase)
        if slowdown and self._delayed_in.get(phase) != self._link.step:
            self._delayed_in[phase] = self._link.step
            self.marks.synchronize()  # or the GPU's queue of work would hide the delay
            self._sleep(slowdown.delay)

    def stretch(self, phase: str) -> None:
        """Make the work since the last call, which was of this phase, take as long as a straggler's."""
        slowdown = self._steering.slowdowns.get("forward" if phase == AFTER_FORWARD else phase)
        if slowdown and slowdown.factor > 1:
            self.marks.synchronize()
            self._sleep((slowdown.factor - 1) * (self._link.time() - self._stretched_until))
        self._stretched_until = self._link.time()

    def cut(self, step: int, switches: int, transfers: int) -> Period:
        """End a period with the first so many switches and transfers. It is written by the next `write`."""
        period = Period(self.switches[:switches], step, self.transfers[:transfers])
        del self.switches[: switches - 1]
        del self.transfers[:transfers]
        self._unwritten.append(period)
        return period

    def write(self, at_the_end: bool = False) -> None:
        """Post the rows of the periods that the device has finished."""
        while self._unwritten:
            period = self._unwritten[0]
            # A transfer that outlasts its period gets until the end of the next.
            may_wait = len(self._unwritten) == 1 and not at_the_end
            if may_wait and any(transfer.ended is None for transfer in period.transfers):
                return
            if not all(map(self.marks.has_passed, period.marks())):
                return
            for row in rows_of(self._unwritten.popleft(), self._link.start.rank, self.marks):
                self._link.post(row)

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        self._stretched_until = self._link.time()
