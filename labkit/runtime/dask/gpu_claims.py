"""Which of a host's GPUs other runs are using.

Runs may come from different notebooks and different Dask clusters, so a claim on a GPU is an empty file in
the host's temporary folder. It counts only while its process lives.
"""

import os
import re
import socket
import tempfile
import zlib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

_FILE_NAME = re.compile(r"(?P<prefix>.+)-(?P<run_id>\w+)-(?P<pid>\d+)")


class Claim:
    """This process's use of a GPU for one run."""

    def __init__(self, bus_id: str, run_id: str):
        self._file = Path(tempfile.gettempdir(), f"{_prefix(bus_id)}-{run_id}-{os.getpid()}")
        with suppress(OSError):  # on a full disk, sharing a GPU is better than no run
            self._file.touch()

    def drop(self) -> None:
        self._file.unlink(missing_ok=True)


def count_claims(bus_ids: list[str], except_run: str = "") -> Counter[str]:
    """How many workers use each of these GPUs."""
    users: Counter[str] = Counter()
    if not bus_ids:
        return users
    by_prefix = {_prefix(bus_id): bus_id for bus_id in bus_ids}
    for file in Path(tempfile.gettempdir()).glob("labkit-gpu-*"):
        claim = _FILE_NAME.fullmatch(file.name)
        if not claim or claim["prefix"] not in by_prefix or claim["run_id"] == except_run:
            continue
        if psutil.pid_exists(int(claim["pid"])):
            users[by_prefix[claim["prefix"]]] += 1
        else:
            with suppress(OSError):  # it may be another user's
                file.unlink()
    return users


def _prefix(bus_id: str) -> str:
    """Hosts can share a temporary folder, and their GPUs have the same bus ids."""
    checksum = zlib.crc32(f"{socket.gethostname()} {bus_id}".encode())
    return f"labkit-gpu-{checksum:08x}"
