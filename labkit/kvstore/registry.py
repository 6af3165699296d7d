"""The stores by name, and which settings each can be paired with."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.comm.comm import Comm
from labkit.compression.compressors import Compressor, Narrowing
from labkit.errors import ConfigError, check_choice
from labkit.kvstore.client import ServerStore
from labkit.kvstore.hosts import HostStore
from labkit.kvstore.replicas import ReplicaStore
from labkit.kvstore.store import Options, Store
from labkit.kvstore.strategies import Allreduce, LocalSGD, Strategy, Zero


@dataclass(frozen=True)
class Kind:
    open: Callable[[Comm, Options], Store]
    servers: bool = False
    takes_algorithm: bool = False
    compressors: type[Compressor] | None = Compressor  # those that it accepts
    why_not: str = ""  # of the others


STORES = {
    "dist_sync": Kind(lambda comm, options: ServerStore(comm, options, None), servers=True),
    "dist_async": Kind(lambda comm, options: ServerStore(comm, options, math.inf), servers=True),
    "dist_ssp": Kind(lambda comm, options: ServerStore(comm, options, options.max_lag), servers=True),
    "dist_device_sync": Kind(HostStore, servers=True),
    "allreduce": Kind(
        lambda comm, options: ReplicaStore(comm, Allreduce(options.algorithm)), takes_algorithm=True
    ),
    "zero": Kind(
        lambda comm, options: ReplicaStore(comm, Zero()),
        compressors=Narrowing,
        why_not="it sums each chunk on one rank, which of the compressors only fp16 and bf16 allow",
    ),
    "local_sgd": Kind(
        lambda comm, options: ReplicaStore(comm, LocalSGD(options.local_steps, options.algorithm)),
        takes_algorithm=True,
        compressors=None,
        why_not="it sends weights, and never a gradient",
    ),
}


def kind_of(kvstore: Any) -> Kind:
    """From a name or a `Strategy`."""
    strategy = kvstore() if isinstance(kvstore, type) and issubclass(kvstore, Strategy) else kvstore
    if not isinstance(strategy, Strategy):
        check_choice("kvstore", kvstore, STORES)
        return STORES[kvstore]
    if type(strategy).exchange is Strategy.exchange:
        raise ConfigError(f"kvstore: {name_of(strategy)} must define exchange(comm, weights, grads, ...).")
    why_not = "a Strategy decides for itself what it sends"
    return Kind(lambda comm, options: ReplicaStore(comm, strategy), compressors=None, why_not=why_not)


def name_of(kvstore: Any) -> str:
    return kvstore if isinstance(kvstore, str) else getattr(kvstore, "__name__", type(kvstore).__name__)


def check_pairing(kvstore: Any, compressor: Compressor | None, algorithm: Any) -> None:
    kind, name = kind_of(kvstore), name_of(kvstore)
    if algorithm != "auto" and not kind.takes_algorithm:
        raise ConfigError(f"algorithm chooses an allreduce, and {name} makes none. Use kvstore='allreduce'.")
    if compressor and not (kind.compressors and isinstance(compressor, kind.compressors)):
        raise ConfigError(f"This compression cannot be used with {name}: {kind.why_not}.")
    if compressor and algorithm != "auto":
        raise ConfigError(
            "compression cannot be used with a chosen algorithm: packed values cannot be added hop by hop, "
            "so each compressor has a collective of its own. Leave algorithm='auto'."
        )
