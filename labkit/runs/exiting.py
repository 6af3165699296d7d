"""When Python exits, or is told to by SIGTERM, the runs that are still going are stopped and saved."""

import atexit
import os
import signal
import sys
import threading
from types import FrameType
from typing import Protocol

TERMINATED = 128 + signal.SIGTERM  # the exit code by which shells and Slurm know it
_SHORT_WAIT = 0.2  # seconds; on Windows, Ctrl-C cannot interrupt a long one


class Stoppable(Protocol):
    ended: threading.Event

    def stop(self, in_a_hurry: bool = False) -> None: ...


live: set[Stoppable] = set()
_terminating = threading.Event()


def catch_sigterm() -> None:
    """Unless the program has its own use for it. A notebook's kernel would only end its cell."""
    is_ours_to_catch = (
        threading.current_thread() is threading.main_thread() and "ipykernel" not in sys.modules
    )
    if is_ours_to_catch and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _on_sigterm)


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if not live and not _terminating.is_set():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    elif not _terminating.is_set():  # Slurm may send it more than once
        _terminating.set()
        raise SystemExit(TERMINATED)


def stop_all() -> None:
    runs = list(live)
    for run in runs:
        run.stop(in_a_hurry=True)
    for run in runs:
        while not run.ended.wait(_SHORT_WAIT):
            pass


# Unlike `atexit`, this runs before Dask and the embedded cluster shut down, whenever those were started.
getattr(threading, "_register_atexit", atexit.register)(stop_all)
if hasattr(os, "register_at_fork"):  # a forked child has none of the runs' threads
    os.register_at_fork(after_in_child=live.clear)
