"""All that watches one script. It is set up as soon as the script has imported PyTorch."""

from collections.abc import Callable

from labkit.comm.comm import Comm
from labkit.pytorch.script.backend import Backend
from labkit.pytorch.script.call_notes import CallNotes
from labkit.pytorch.script.collectives import Collectives
from labkit.pytorch.script.hooks import Hooks
from labkit.pytorch.script.link import Link
from labkit.pytorch.script.steering import Steering
from labkit.pytorch.script.steps import Steps
from labkit.pytorch.script.waits import Waits
from labkit.pytorch.script.weights import NotKept, own_shards
from labkit.runtime.script.protocol import Shard


class Watcher:
    """With a `comm`, the script's collectives run over that."""

    def __init__(
        self, link: Link, steering: Steering, comm: Comm | None, on_error: Callable[[BaseException], None]
    ):
        self._link = link
        self._steps = Steps(link, steering)
        notes = CallNotes(link.start)
        waits = Waits(self._steps.phases, notes)
        backend = Backend(link, comm, on_error) if comm else None
        for part in Hooks(self._steps, waits), Collectives(link, self._steps, notes, waits, backend), waits:
            part.install()

    def write_last_rows(self, failed: bool) -> None:
        self._steps.finish(failed)

    def weights(self) -> dict[str, Shard]:
        try:
            return own_shards(self._steps.samples, self._steps.memory.trained(), self._link.start.rank)
        except NotKept as reason:
            self._link.note(f"The run has no copy of the weights, as {reason}.")
            return {}
