"""What a runtime is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from labkit.comm.comm import Comm
from labkit.config.deployment import Deployment
from labkit.errors import ConfigError
from labkit.runtime.pickling import pickle_with_users_code


class LeastMemory(NamedTuple):
    """Bytes of weights, gradients and the optimizer's state. Activations and buffers come on top."""

    worker: float = 0
    server: float = 0


@dataclass
class Job:
    deployment: Deployment
    program: bytes  # from `pack_program`
    data: bytes | None = None  # from `pack`; its contents are handed to every worker
    data_token: str = ""  # equal for equal data, so that a cluster need not be sent it twice
    pace: float | None = None  # on the virtual clock, the most steps to play in a real second
    memory: LeastMemory = field(default_factory=LeastMemory)
    only_on: tuple[str, ...] = ()  # the Dask workers to choose from, if not all


def pack_program(worker: Callable[[Comm, Any], Any], server: Callable[[Comm], None]) -> bytes:
    """Each worker will run `worker(comm, data)`, and each server `server(comm)`."""
    return pack((worker, server))


def pack(value: Any) -> bytes:
    """Freeze `value` as it is now, with any code from the user's own folder."""
    try:
        return pickle_with_users_code(value)
    except Exception as error:
        raise ConfigError(
            f"A function, model or dataset of this run cannot be sent to the workers ({error}). "
            "Make such objects inside the function instead of using them from outside it."
        ) from error
