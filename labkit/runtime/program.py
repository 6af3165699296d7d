"""How a rank runs its job's program, on either runtime."""

import pickle
import sys
from contextvars import ContextVar
from typing import Any, TextIO

from labkit.comm.comm import Comm
from labkit.comm.context import RankContext
from labkit.comm.work import enter_lane
from labkit.config.deployment import Deployment
from labkit.record.events import Recorder

_printing_to: ContextVar[Recorder] = ContextVar("printing_to")


def run_program(context: RankContext, deployment: Deployment, program: bytes, data: Any) -> Any:
    """Run one rank on the calling thread or greenlet. Each gets a copy of the program of its own."""
    worker, server = pickle.loads(program)
    if not isinstance(sys.stdout, _RankOutput):
        sys.stdout = _RankOutput(sys.stdout)
    _printing_to.set(context.recorder)
    enter_lane("main")
    context.slow_down(deployment.stragglers)
    comm = Comm(context)
    return worker(comm, data) if context.role == "worker" else server(comm)


class _RankOutput:
    """Stands in for `sys.stdout`, so that what a rank prints reaches the notebook."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> int:
        recorder = _printing_to.get(None)
        if recorder is None:  # it is not a rank that prints
            return self._stream.write(text)
        recorder.output.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
