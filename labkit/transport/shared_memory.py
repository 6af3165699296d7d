"""Reusable memory, which other processes on the host can map.

Shared slabs are Linux's anonymous memory files. They have no name to leave behind when a process is
killed, and a small /dev/shm does not limit them. Elsewhere ranks on one host talk over TCP.
"""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from labkit.device import Array, Shape

Location = tuple[int, int]  # where a peer can find an array: a memory file, and an offset into it

_CLOSE_ON_EXEC = 1
_NO_FILE = -1  # as `mmap` spells private memory
_FIRST_SLAB = 64 << 20  # bytes; a page takes no memory until it is touched
# NumPy's large arrays start 16 bytes into a page. AMD's processors copy far slower to an address
# just ahead of its source within the page, so blocks start half a page away.
_SKEW = 2048


def _memory_file() -> int:
    """Through libc, as Pythons built for old systems, conda's among them, lack `os.memfd_create`."""
    if sys.platform != "linux":
        raise OSError("memory files are Linux's")
    file = ctypes.CDLL(None, use_errno=True).memfd_create(b"labkit", _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


@cache
def memory_domain() -> str | None:
    """A name common to all processes that can map each other's slabs; None if this one cannot share."""
    try:
        file = _memory_file()
        try:
            os.close(os.open(f"/proc/{os.getpid()}/fd/{file}", os.O_RDONLY))
        finally:
            os.close(file)
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.stat('/proc/self').st_uid}"
    except (AttributeError, OSError):
        return None


def _block_size(nbytes: int) -> int:
    """Round up to one of a few sizes, so that blocks can be reused. It wastes an eighth at most."""
    eighth = 1 << max(nbytes.bit_length() - 4, 0)  # of the power of two below
    grain = max(mmap.PAGESIZE, eighth)
    return math.ceil(nbytes / grain) * grain


@dataclass
class _Slab:
    memory: mmap.mmap
    file: int
    start: int  # its address in this process
    used: int = _SKEW


class Arena:
    """Hands out arrays, and takes a block back when the last view of it is gone."""

    def __init__(self, shared: bool):
        self._shared = shared
        self._slabs: list[_Slab] = []
        self._free: defaultdict[int, list[tuple[_Slab, int]]] = defaultdict(list)  # by size
        self._lock = threading.Lock()

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        nbytes = math.prod(shape) * np.dtype(dtype).itemsize
        size = _block_size(nbytes)
        with self._lock:
            free = self._free[size]
            block = free.pop() if free else self._new_block(size)
        slab, offset = block
        raw = np.frombuffer(slab.memory, "uint8", size, offset)
        weakref.finalize(raw, free.append, block)
        return raw[:nbytes].view(dtype).reshape(shape)

    def locate(self, x: Array) -> Location | None:
        """Where a peer can find `x`, if it lies in this arena."""
        address = x.ctypes.data
        for slab in self._slabs:
            if 0 <= address - slab.start < slab.used:
                return slab.file, address - slab.start
        return None

    def close(self) -> None:
        """Let go of all slabs. Each is unmapped once no array uses it."""
        with self._lock:
            slabs = self._slabs
            self._slabs = []
            self._shared = False  # so that a late allocation opens no file
            self._free.clear()
        for slab in slabs:
            if slab.file != _NO_FILE:
                os.close(slab.file)

    def _new_block(self, size: int) -> tuple[_Slab, int]:
        """A slab, and an offset into it."""
        roomy = [slab for slab in self._slabs if len(slab.memory) - slab.used >= size]
        slab = roomy[0] if roomy else self._new_slab(size)
        offset = slab.used
        slab.used += size
        return slab, offset

    def _new_slab(self, size: int) -> _Slab:
        """Slabs grow with the arena, so that a large one has few of them."""
        used = sum(slab.used for slab in self._slabs)
        length = max(_SKEW + size, _FIRST_SLAB, used // 2)
        file = _NO_FILE
        if self._shared:
            file = _memory_file()
            os.ftruncate(file, length)
        memory = mmap.mmap(file, length)
        slab = _Slab(memory, file, start=np.frombuffer(memory, "uint8").ctypes.data)
        self._slabs.append(slab)
        return slab


class PeerArena:
    """Another process's arena, mapped as its slabs are first mentioned."""

    def __init__(self, pid: int):
        self._pid = pid
        self._slabs: dict[int, mmap.mmap] = {}

    def view(self, file: int, offset: int, size: int, dtype: DTypeLike) -> Array:
        if file not in self._slabs:
            with open(f"/proc/{self._pid}/fd/{int(file)}", "r+b") as slab:
                self._slabs[file] = mmap.mmap(slab.fileno(), 0)
        return np.frombuffer(self._slabs[file], dtype, size, offset)
