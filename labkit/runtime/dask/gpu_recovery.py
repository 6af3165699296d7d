"""What becomes of a Dask worker whose GPU a run has left unfit.

After an error such as an illegal address, CUDA refuses every call until the process ends. The only cure is a
new process. Dask's nanny starts one; with no nanny, the Dask worker is kept from runs on GPUs.
"""

import faulthandler
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_CLEARING_TIME = 20  # seconds


class GpuRecovery:
    def __init__(self, has_nanny: bool):
        self._has_nanny = has_nanny
        self.broken = ""  # why this process cannot use a GPU

    def give_back_gpu(self, transport: Any) -> None:
        """After a run, with its `GpuTransport`."""
        if transport.is_stuck():  # with no nanny the thread is left behind, and later runs get new ones
            self.restart_if_possible("a call to NCCL never returned")
        try:
            transport.free_gpu_memory()
        except RuntimeError as error:
            self._give_up_gpu(f"its last run left CUDA with the error {error}")

    @contextmanager
    def deadline(self, on_giving_up: Callable[[], None]) -> Iterator[None]:
        """For clearing up after a run, which a kernel that never ends would hold up for ever."""

        def give_up() -> None:
            self._give_up_gpu(f"the last run's work on its GPU had not ended after {_CLEARING_TIME} s")
            on_giving_up()

        timer = threading.Timer(_CLEARING_TIME, give_up)
        timer.daemon = True
        timer.start()
        if self._has_nanny and sys.__stderr__:  # a call that hangs may hold the GIL, which this does not need
            faulthandler.dump_traceback_later(_CLEARING_TIME + 5, exit=True, file=sys.__stderr__)
        try:
            yield
        finally:
            timer.cancel()
            if self._has_nanny:
                faulthandler.cancel_dump_traceback_later()

    def restart_if_possible(self, why: str) -> None:
        if self._has_nanny:
            logging.getLogger("distributed.worker").error("labkit is restarting this worker: %s", why)
            os._exit(1)  # an orderly exit would wait for CUDA

    def _give_up_gpu(self, why: str) -> None:
        self.restart_if_possible(why)
        self.broken = why
