"""Sums through files, from raw pointers."""

import ctypes
import os
import tempfile
import time
from pathlib import Path

import numpy

from cupy import cuda

available = True
NCCL_SUM = 0
_TYPES = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64")
globals().update({f"NCCL_{name.upper()}": code for code, name in enumerate(_TYPES)})


def get_unique_id():
    return os.fsencode(tempfile.mkdtemp(dir=os.environ["STAND_IN_SCRATCH"]))


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert isinstance(commId, bytes)
        self._folder, self._size, self._rank, self._round = Path(os.fsdecode(commId)), ndev, rank, 0
        cards = self._gather(cuda.runtime.deviceGetPCIBusId(cuda.current()).encode())
        assert len(set(cards)) == ndev, "Duplicate GPU detected"

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        dtype = numpy.dtype(_TYPES[datatype])
        terms = self._gather(ctypes.string_at(sendbuf, count * dtype.itemsize))
        total = sum(numpy.frombuffer(term, dtype) for term in terms)
        ctypes.memmove(recvbuf, total.ctypes.data, total.nbytes)

    def abort(self):
        self._folder = None

    def _gather(self, content):
        self._round += 1
        files = [self._folder / f"{self._round}-{rank}" for rank in range(self._size)]
        (draft := files[self._rank].with_suffix(".draft")).write_bytes(content)
        draft.rename(files[self._rank])
        while not all(file.exists() for file in files):
            time.sleep(0.001)
        return [file.read_bytes() for file in files]
