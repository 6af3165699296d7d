"""One rank on a Dask worker: its transport, its context, and the thread that runs its function."""

import ctypes
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

from labkit.comm.context import RankContext
from labkit.config.deployment import Deployment
from labkit.errors import Aborted
from labkit.record.events import Recorder
from labkit.runtime.dask.protocol import GpuRequest, RankState
from labkit.runtime.deadlock import Stall
from labkit.runtime.failure import Failure
from labkit.runtime.frames import where_blocked
from labkit.runtime.program import run_program
from labkit.transport.cpu import CpuTransport
from labkit.transport.options import Options
from labkit.transport.transport import Transport


class Rank:
    """It is also its transport's `FailureHandler`."""

    transport: Transport

    def __init__(
        self,
        options: Options,
        gpu: GpuRequest | None,
        recorder: Recorder,
        on_failure: Callable[[Failure], None],
    ):
        self.address = options.address
        self.begun = False  # its clock has been set
        self.finished = False
        self._on_failure = on_failure
        self._is_leaving = False
        self._thread: int | None = None  # while it is in its function
        if gpu is None:
            self.transport = CpuTransport(options, recorder, failures=self)
        else:
            from labkit.transport.gpu.transport import GpuTransport  # which imports CuPy

            self.transport = GpuTransport(
                options, recorder, failures=self, gpu=gpu.number, timeout=gpu.timeout
            )
        self.context = RankContext(self.transport.endpoint, self.transport.lanes, self.transport.timeline)

    def run(self, deployment: Deployment, program: bytes, data: Any) -> bytes | None:
        """Its function's result, pickled; or None if it failed or was aborted."""
        try:
            packed = cloudpickle.dumps(self._call(deployment, program, data))
        except BaseException as error:
            if not isinstance(error, Aborted):
                self.raised(error)
            self._is_leaving = True
            with suppress(RuntimeError):  # as from a GPU that the run has left unfit
                self.context.keeper.move_to_host()
            self._is_leaving = False
            return None
        self.finished = True
        return packed

    @property
    def is_running(self) -> bool:
        return self._thread is not None or self._is_leaving

    def raised(self, error: BaseException) -> None:
        self._on_failure(Failure.of(self.address, error))

    def lost_peer(self, reason: str) -> None:
        self._on_failure(Failure(self.address, reason, secondary=True))

    def state(self, finished: bool, with_stalls: bool) -> RankState:
        """Its threads go on meanwhile, so reading in another order could show a false deadlock."""
        endpoint = self.transport.endpoint
        received = dict(endpoint.frames_received)  # before the stalls, which a frame counted here has ended
        stalls = self._stalls() if with_stalls else {}
        may_still_send = endpoint.may_still_send()  # before the frames sent, which that sending adds to
        return RankState(
            finished=finished,
            waiting=self._thread in stalls,
            stalls=list(stalls.values()),
            frames_sent=endpoint.frames_sent(),
            frames_received=received,
            may_still_send=may_still_send,
        )

    def interrupt(self) -> None:
        """Raise `Aborted` in its function, which is busy in code that makes no call to `Comm`."""
        if thread := self._thread:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Aborted))

    def free(self) -> None:
        self.transport.free()
        self.context.resources.clear()
        self.context.keeper.forget()

    def _call(self, deployment: Deployment, program: bytes, data: Any) -> Any:
        try:
            self._thread = threading.get_ident()
            self.transport.begin()
            self.begun = True
            result = run_program(self.context, deployment, program, data)
            self.transport.finish()
            for name, value in self.transport.metrics().items():
                self.context.log(name, value)
            return result
        finally:
            self._thread = None

    def _stalls(self) -> dict[int, Stall]:
        """What each of its blocked threads is waiting for, and where."""
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # a cycle through this frame would keep every thread's arrays alive
        return {
            thread: Stall(self.address, waitable.peer, waitable.wants, where_blocked(frames[thread]))
            for thread, waitable in self.transport.waits.blocked.copy().items()
            if thread in frames and not waitable.done
        }
