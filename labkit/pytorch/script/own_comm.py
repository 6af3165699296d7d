"""A `Comm` between the scripts' processes. Their agents have one too, but not the scripts' memory."""

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from labkit.comm.comm import Comm
from labkit.comm.context import RankContext
from labkit.pytorch.script.link import Link
from labkit.record.events import Recorder
from labkit.runtime.script.protocol import Listening
from labkit.transport.cpu import CpuTransport


@dataclass
class _Failures:
    raised: Callable[[BaseException], None]

    def lost_peer(self, reason: str) -> None:
        """The peer's agent reports what became of it, and the caller then ends this process."""


def connect(link: Link, on_error: Callable[[BaseException], None]) -> Comm | None:
    """Tell the agent of this process. The result is None unless labkit is the script's backend."""
    options = link.start.options
    if options is None:
        link.post(Listening(os.getpid(), port=0))
        return None
    recorder = Recorder()
    recorder.rows["spans"] = deque(maxlen=0)  # the watcher draws the collectives, whatever their backend
    transport = CpuTransport(options, recorder, _Failures(on_error))
    link.post(Listening(os.getpid(), transport.port))
    link.flush()
    transport.set_contacts(link.contacts.get())
    return Comm(RankContext(transport.endpoint, transport.lanes, transport.timeline))
