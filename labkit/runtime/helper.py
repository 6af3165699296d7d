"""How both runtimes start their helper processes."""

import os
import subprocess
import sys
from typing import Any

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def helper_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]  # -P: a file of the user's must not shadow a library


def helper_options() -> dict[str, Any]:
    """Arguments for `Popen`: pipes, one BLAS thread, the caller's imports, and none of its Ctrl-C."""
    environment = os.environ | dict.fromkeys(_THREAD_LIMITS, "1")
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[1:], sys.path[0]]))
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": environment}
    if sys.platform == "win32":
        return options | {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return options | {"start_new_session": True}
