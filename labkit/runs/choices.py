"""The names that a setting takes, for the command's help and the dashboard's lists."""

from collections.abc import Collection
from typing import Any

from labkit.comm.allreduce import ALGORITHMS
from labkit.compression.compressors import COMPRESSORS
from labkit.config.catalog import SETTINGS
from labkit.errors import check_choice
from labkit.kvstore.registry import STORES
from labkit.optimizer import OPTIMIZERS
from labkit.parallel.schedules import SCHEDULES


def choices_of(setting: str) -> list[str]:
    """Empty for a setting that is no choice among names. Some also take the user's own objects."""
    defined_by_code: dict[str, Collection[str]] = {
        "kvstore": STORES,
        "optimizer": OPTIMIZERS,
        "algorithm": ["auto", *ALGORITHMS],
        "schedule": SCHEDULES,
        "compression": COMPRESSORS,
    }
    if SETTINGS[setting].kind != "string":
        return []
    return list(defined_by_code.get(setting, SETTINGS[setting].choices))


def check_algorithm(algorithm: Any) -> None:
    """It is an allreduce's name, or the user's own function."""
    if not callable(algorithm):
        check_choice("algorithm", algorithm, choices_of("algorithm"))
