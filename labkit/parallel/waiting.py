"""Collectives run on a lane, so that the timeline shows both the transfer and what the worker lost to it."""

from typing import Any

from labkit.comm.comm import Comm
from labkit.comm.endpoint import Handle


def wait_for(comm: Comm, handle: Handle, key: str) -> Any:
    """`key` tells a diagnosis what the wait was for."""
    if handle.done:
        return handle.wait()
    with comm.work("wait", key=key):
        return handle.wait()
