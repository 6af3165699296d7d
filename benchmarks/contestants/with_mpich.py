"""One rank of MPICH's in-place allreduce."""

import common
import numpy as np
from mpi4py import MPI


def sums(world, nbytes):
    x = np.empty(nbytes // 4, "float32")
    calls = lambda values: np.copyto(x, values), lambda: world.Allreduce(MPI.IN_PLACE, x), lambda: x
    return common.time_sums(nbytes, world.rank, world.size, *calls, world.Barrier)


if __name__ == "__main__":
    seconds = [sums(MPI.COMM_WORLD, size) for size in common.job()["sizes"]]
    if MPI.COMM_WORLD.rank == 0:
        common.report(seconds)
