"""A failure that is made on purpose."""

from typing import Literal

from labkit.config.validated import Index, Validated


class Fault(Validated):
    """A failure that you cause on purpose. Give a list of these as the setting `faults`.

    It strikes once, when the worker with this `rank` comes to `step`. With `role="server"`, it strikes a
    server instead. `kind` says what happens.

    - `"kill"` ends the rank's process.
    - `"freeze"` makes it hang.
    - `"raise"` raises an exception in it.
    - `"corrupt"` makes a worker send noise in place of its gradients, until the run ends.

    >>> print(Fault(rank=1, step=20, kind="kill"))
    kill worker 1 at step 20
    """

    rank: Index
    step: Index
    kind: Literal["kill", "freeze", "raise", "corrupt"] = "kill"
    role: Literal["worker", "server"] = "worker"

    def __str__(self) -> str:
        return f"{self.kind} {self.role} {self.rank} at step {self.step}"
