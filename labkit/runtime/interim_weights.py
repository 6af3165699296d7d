"""Rank 0's newest weights go up now and then, so that a run has some even if all its processes die."""

import time

from labkit.comm.context import RankContext

_SHORTEST_GAP = 2.0  # real seconds
_BYTES_A_SECOND = 5e6  # the most that they take, on average


class InterimWeights:
    def __init__(self) -> None:
        self._last_time = time.monotonic()
        self._last_step = -1

    def offer(self, context: RankContext) -> None:
        """Call it before each report. If the weights are due, it adds them to what is reported."""
        piece = context.keeper.weights
        if context.address != 0 or piece is None or piece.label.step == self._last_step:
            return
        if time.monotonic() - self._last_time > max(_SHORTEST_GAP, piece.nbytes / _BYTES_A_SECOND):
            self._last_time = time.monotonic()
            self._last_step = piece.label.step
            context.recorder.pieces.append(piece)
