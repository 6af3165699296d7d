"""A laboratory for distributed training: parameter servers and allreduce, to launch, steer and read.

The public API is what `__all__` lists here and in `kvstore`, `nn` and `optimizer`, as docs/api.md
describes it. The other modules are there to be read, and may change.
"""

from importlib import import_module
from typing import Any

from labkit._released import keep_old_names

__version__ = "0.4.0"

# Names are imported on first use, so that a rank never pays for widgets, pandas or matplotlib.
_DEFINED_IN = {
    "Comm": "comm.comm",
    "Compressor": "compression.base",
    "ConfigError": "errors",
    "DataError": "errors",
    "Fault": "config.fault",
    "Lab": "ui.lab",
    "OutOfMemory": "errors",
    "Profile": "runs.profile",
    "Run": "runs.run",
    "RunError": "errors",
    "ServerPolicy": "kvstore.policy",
    "Strategy": "kvstore.strategies",
    "Straggler": "config.straggler",
    "VirtualCluster": "config.cluster",
    "bench": "tools.bench",
    "calibrate": "tools.calibrate",
    "check": "tools.check",
    "compare": "tools.compare",
    "exercise": "course.exercises",
    "grade": "course.grading",
    "launch": "runs.launch",
    "load": "runs.run",
    "mystery": "course.mysteries",
    "spmd": "runs.spmd",
    "sweep": "tools.sweep",
    "torchrun": "runs.torchrun",
    "train": "runs.launch",
    "tune": "tools.tuning.tune",
}
_MODULES = ("kvstore", "nn", "optimizer")

__all__ = [*_DEFINED_IN, *_MODULES]

keep_old_names()


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"labkit.{name}")
    if name in _DEFINED_IN:
        return getattr(import_module(f"labkit.{_DEFINED_IN[name]}"), name)
    raise AttributeError(f"module 'labkit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
