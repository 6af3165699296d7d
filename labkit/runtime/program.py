"""How a rank runs its job's program, on either runtime."""

import pickle
from typing import Any

from labkit.comm.comm import Comm
from labkit.comm.context import RankContext
from labkit.comm.work import enter_lane
from labkit.config.deployment import Deployment


def run_program(context: RankContext, deployment: Deployment, program: bytes, data: Any) -> Any:
    """Run one rank on the calling thread or greenlet. Each gets a copy of the program of its own."""
    enter_lane("main", recorder=context.recorder)
    worker, server = pickle.loads(program)
    context.slow_down(deployment.stragglers)
    comm = Comm(context)
    return worker(comm, data) if context.role == "worker" else server(comm)
