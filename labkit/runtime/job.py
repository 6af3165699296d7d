"""What a runtime is given, and how it starts each rank."""

import io
import pickle
import sys
import threading
from collections.abc import Callable, Generator
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, TextIO

import cloudpickle

from labkit.comm.comm import Comm
from labkit.comm.endpoint import Endpoint
from labkit.comm.work import enter_lane
from labkit.config.deployment import Deployment
from labkit.errors import ConfigError
from labkit.record.events import Recorder

# A run in progress. It yields a few times a second, returns the workers' results by rank or raises
# `RunError`, and is aborted by closing it. However it ends, it leaves nothing running.
Execution = Generator[None, None, list[Any]]


@dataclass
class Job:
    deployment: Deployment
    program: bytes  # from `pack_program`
    data: bytes | None = None  # from `pack`; its contents are handed to every worker
    data_token: str = ""  # equal for equal data, so that a cluster need not be sent it twice
    pace: float | None = None  # on the virtual clock, the most steps to play in a real second
    memory: tuple[float, float] = (0, 0)  # the least bytes that a worker needs, and a server
    only_on: tuple[str, ...] = ()  # the Dask workers to choose from, if not all
    changes: list[dict[str, Any]] = field(default_factory=list)  # the caller appends during the run


_packing = threading.Lock()  # cloudpickle's list of modules to send by value is global


def pack_program(worker: Callable[[Comm, Any], Any], server: Callable[[Comm], None]) -> bytes:
    return pack((worker, server))


def pack(value: Any) -> bytes:
    """Freeze `value` as it is now, with any code from the user's own folder."""
    with _packing:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [module for module in _users_modules() if module.__name__ not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(file := io.BytesIO()).dump(value)
            return file.getvalue()
        except Exception as error:
            raise ConfigError(
                f"A function, model or dataset of this run cannot be sent to the workers ({error}). "
                "Make such objects inside the function instead of using them from outside it."
            ) from error
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps each function's file name, which cloudpickle drops, so that tracebacks can show their lines."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            return _code_from, (obj.co_filename, *self.dispatch_table[CodeType](obj))
        return super().reducer_override(obj)


def _code_from(file: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _users_modules() -> list[ModuleType]:
    """Modules from the working folder or the script's, which workers may lack or have an old copy of."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    folders = (str(Path.cwd()), str(Path(script or "script").absolute().parent))
    installed = (str(Path(sys.base_prefix, "lib")), str(Path(sys.base_prefix, "Lib")))
    found = []
    for name, module in list(sys.modules.items()):
        names = vars(module) if type(module) is ModuleType else {}
        file = names.get("__file__") or ""
        own = file.startswith(folders) and file.endswith(".py") and not file.startswith(installed)
        if own and "-packages" not in file and names["__name__"] == name and name.split(".")[0] != "labkit":
            found.append(module)
    return found


def run_rank(endpoint: Endpoint, deployment: Deployment, program: bytes, data: Any) -> Any:
    """Run one rank on the calling thread or greenlet. Each gets a copy of the program of its own."""
    worker, server = pickle.loads(program)
    if not isinstance(sys.stdout, _RankOutput):
        sys.stdout = _RankOutput(sys.stdout)
    _printing_to.set(endpoint.recorder)
    enter_lane("main")
    endpoint.slow_down(deployment.stragglers)
    comm = Comm(endpoint)
    return worker(comm, data) if endpoint.role == "worker" else server(comm)


_printing_to: ContextVar[Recorder] = ContextVar("printing_to")


class _RankOutput:
    """Stands in for `sys.stdout`, so that what a rank prints reaches the notebook."""

    def __init__(self, stream: TextIO):
        self._stream = stream

    def write(self, text: str) -> int:
        if (recorder := _printing_to.get(None)) is None:
            return self._stream.write(text)
        recorder.output.append(text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
