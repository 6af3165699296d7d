"""The ring between two hosts with 1 Gbit/s links, and a bare socket that sends as many bytes one way."""

import socket
import sys
import time
from pathlib import Path

import common
import numpy as np
import psutil

import labkit

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from hosts import Hosts


def ring(comm, nbytes):
    x = comm.empty(nbytes // 4, "float32")
    calls = lambda values: np.copyto(x, values), lambda: comm.allreduce(x, "ring"), lambda: x, comm.barrier
    return common.time_sums(nbytes, comm.rank, comm.size, *calls)


def bare(comm, nbytes):
    """Timed at the receiver, from the end of a first helping that gets TCP up to speed."""
    data, nothing = bytearray(nbytes), np.empty(0)
    if comm.rank == 1:
        with socket.create_connection(tuple(comm.recv(nothing, 0))) as link:
            link.sendall(data)
            link.sendall(data)
        return None
    with socket.create_server((psutil.net_if_addrs()["ib0"][0].address, 0)) as listener:
        comm.send(nothing, 1, meta=listener.getsockname())
        with listener.accept()[0] as link:
            link.recv_into(data, nbytes, socket.MSG_WAITALL)
            start = time.perf_counter()
            assert link.recv_into(data, nbytes, socket.MSG_WAITALL) == nbytes
            return time.perf_counter() - start


if __name__ == "__main__":
    hosts, (size,) = Hosts(2), common.job()["sizes"]
    with hosts.cluster() as cluster:
        hosts.limit("1gbit")
        both = labkit.spmd(lambda c: (ring(c, size), bare(c, size)), transport="tcp", cluster=cluster.client)
    common.report([both[0]])
