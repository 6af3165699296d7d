"""A rank's `Storage` in a simulation. A piece counts only once the time to write it has passed."""

from labkit.comm.clock import Clock
from labkit.comm.storage import Storage
from labkit.record.checkpoint import Piece
from labkit.record.events import Recorder
from labkit.runtime.virtual.hardware import Hardware


class VirtualStorage(Storage):
    def __init__(self, clock: Clock, recorder: Recorder, hardware: Hardware, role: str):
        super().__init__(clock, recorder)
        on_gpu = role == "worker" and hardware.has_gpus
        # A copy within the host reads each byte, and writes it.
        self._copy_bandwidth = hardware.staging_bandwidth if on_gpu else hardware.server_bandwidth / 2
        self._write_bandwidth = hardware.storage_bandwidth

    def seconds_to_host(self, nbytes: int) -> float:
        return nbytes / self._copy_bandwidth

    def write(self, pieces: list[Piece]) -> None:
        self._clock.sleep(sum(piece.nbytes for piece in pieces) / self._write_bandwidth)
        self._recorder.pieces.extend(pieces)
