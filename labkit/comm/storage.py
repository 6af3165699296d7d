"""Where a rank sends its pieces of a checkpoint."""

from labkit.comm.clock import Clock
from labkit.record.checkpoint import Piece
from labkit.record.events import Recorder

_MOST_UNSENT = 64e6  # bytes
_POLL = 0.01  # seconds


class Storage:
    """On a real cluster they travel with the rank's rows to the caller, which writes the file."""

    def __init__(self, clock: Clock, recorder: Recorder):
        self._clock = clock
        self._recorder = recorder

    def seconds_to_host(self, nbytes: int) -> float:
        """The least time that copying so much from the GPU takes. A real copy takes its own time."""
        return 0.0

    def write(self, pieces: list[Piece]) -> None:
        """Return once there is room for more, so that checkpoints cannot pile up in memory."""
        unsent = self._recorder.pieces
        unsent.extend(pieces)
        while sum(piece.nbytes for piece in unsent.copy()) > _MOST_UNSENT:
            self._clock.sleep(_POLL)
