"""How both runtimes start their helper processes, and what a helper does first."""

import os
import signal
import subprocess
import sys
from functools import partial
from typing import Any, BinaryIO

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_STD_INPUT_HANDLE, _STD_OUTPUT_HANDLE = -10, -11  # Windows' numbers for them
HELPERS_OWN_VARIABLES = (*THREAD_LIMITS, "PYTHONPATH", "PYTHONIOENCODING")


def helper_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]  # -P: a file of the user's must not shadow a library


def helper_options() -> dict[str, Any]:
    """Arguments for `Popen`: pipes, one BLAS thread, the caller's imports, and none of its Ctrl-C."""
    environment = os.environ | dict.fromkeys(THREAD_LIMITS, "1")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, import_path()))
    environment["PYTHONIOENCODING"] = "utf-8"  # as the caller reads the log; Windows would use a code page
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    if sys.platform == "win32":
        return options | {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return options | {"start_new_session": True}


def import_path() -> list[str]:
    """The caller's, with its script's folder last. In a notebook, the first entry may be $PYTHONPATH's."""
    first, *others = sys.path
    asked_for = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return list(sys.path) if first in map(os.path.abspath, asked_for) else [*others, first]


def outlast_sigterm(with_children: bool) -> None:
    """Slurm signals every process of a job, and the caller needs its helpers for a last checkpoint.

    They end with the caller anyway. A process that runs users' code must leave its children mortal.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN if with_children else lambda number, frame: None)
    if not with_children and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))


def take_pipes(output: int = 2) -> tuple[BinaryIO, BinaryIO]:
    """In a helper: move the pipes from and to the caller off the standard streams, and return them.

    A helper always has a read waiting on its input. Windows makes every other use of that pipe wait behind
    the read, and both a library that loads and a Python that starts look at their standard input. So they
    would hang. Afterwards the standard input is empty, and the standard output is the file `output`.
    """
    from_caller = os.fdopen(os.dup(0), "rb")  # no child inherits what `os.dup` makes
    to_caller = os.fdopen(os.dup(1), "wb")
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(output, 1)
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        # Windows keeps handles beside the descriptors. `dup2` updates them in python.exe, not in pythonw.exe.
        for handle, descriptor in (_STD_INPUT_HANDLE, 0), (_STD_OUTPUT_HANDLE, 1):
            ctypes.windll.kernel32.SetStdHandle(handle, ctypes.c_void_p(msvcrt.get_osfhandle(descriptor)))
    return from_caller, to_caller
