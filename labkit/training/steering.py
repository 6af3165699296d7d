"""Live changes, and how workers that go in step come to make each one at the same step.

Rank 0 asks every worker which step it has begun, and announces the change for the step after the
furthest. A worker that has answered holds at its next step until it hears. A lane does the answering,
so a worker that is waiting for rank 0 cannot block it. When nothing changes, nothing is sent.

Workers that do not go in step just make a change when they hear of it.
"""

from typing import Any, NamedTuple

from labkit.comm.channel import NOTHING, context_of
from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle
from labkit.config.settings import Config

Change = dict[str, Any]  # an id, and the settings to change; "stop" and "time_up" end the run


class _Agreed(NamedTuple):
    step: int  # at which it takes effect
    change: Change


class Steering:
    def __init__(self, comm: Comm, config: Config, in_step: bool):
        self.config = config
        self.ended_by: str | None = None
        self._comm = comm.group(range(comm.size), "steering")
        self._in_step = in_step
        self._begun = -1
        self._agreed: list[_Agreed] = []
        self._announcement: Handle | None = None
        self._said_time_up = False
        if in_step and comm.rank != 0:
            self._comm.spawn(self._answer)

    def begin(self, step: int) -> None:
        """Bring `config` and `ended_by` up to date for this step."""
        self._begun = step
        if not self._in_step:
            self._agree(step, self._asked_for())
        elif self._comm.rank == 0:
            if changes := self._asked_for():
                self._announce(changes)
        elif self._announcement:
            self._announcement.wait()
        while self._agreed and self._agreed[0].step <= step:
            self._make(self._agreed.pop(0).change, step)

    def close(self) -> None:
        if self._in_step and self._comm.rank == 0:
            self._tell_all("close")

    def _asked_for(self) -> list[Change]:
        changes = self._comm.control()
        limit = self.config.max_seconds
        if limit is not None and self._comm.time() >= limit and not self._said_time_up:
            self._said_time_up = True
            changes.append({"time_up": True})
        return changes

    def _announce(self, changes: list[Change]) -> None:
        self._tell_all("which step?")
        begun = [self._comm.recv(NOTHING, rank) for rank in range(1, self._comm.size)]
        step = max([self._begun, *(theirs + 1 for theirs in begun)])
        self._tell_all([step, changes])
        self._agree(step, changes)

    def _agree(self, step: int, changes: list[Change]) -> None:
        self._agreed.extend([_Agreed(step, change) for change in changes])

    def _tell_all(self, news: Any) -> None:
        for rank in range(1, self._comm.size):
            self._comm.isend(NOTHING, rank, news, priority=1)

    def _answer(self) -> None:
        """On the lane: wait for rank 0's question, and say which step this worker has begun."""
        if self._comm.recv(NOTHING, 0) != "close":
            # In this order, `begin` either sees the announcement coming or has counted its step as begun.
            self._announcement = self._comm.spawn(self._hear)
            self._comm.isend(NOTHING, 0, self._begun, priority=1)

    def _hear(self) -> None:
        """On the lane: take in the announcement, and then wait for the next question."""
        step, changes = self._comm.recv(NOTHING, 0)
        self._agree(step, changes)
        self._comm.spawn(self._answer)

    def _make(self, change: Change, step: int) -> None:
        if change.get("stop") or change.get("time_up"):
            self.ended_by = self.ended_by or ("stop" if change.get("stop") else "time_up")
            return
        self.config = self.config.changed(**change["settings"])
        context = context_of(self._comm)
        context.slow_down(self.config.stragglers)
        context.recorder.changes.append(change | {"step": step, "time": self._comm.time()})
