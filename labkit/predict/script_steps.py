"""A script's steps as lists of what each rank did, and the program that does the same again over `Comm`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from labkit.comm.channel import NOTHING, context_of
from labkit.comm.collectives import wait_all
from labkit.comm.comm import Comm, collective
from labkit.comm.endpoint import Handle
from labkit.comm.work import current_lane
from labkit.record.tables import StepRow

_VALUE = "uint8"  # so that a count of values is one of bytes


class Compute(NamedTuple):
    phase: str
    seconds: float


class Start(NamedTuple):
    """A call to torch.distributed. The fields are as in `CallRow`."""

    name: str
    nbytes: int
    group: tuple[int, ...]  # empty for all ranks
    peer: int
    is_awaited: bool  # within its step


class Wait(NamedTuple):
    call: int  # which of the step's, counted from 0


class Step(NamedTuple):
    actions: list[Compute | Start | Wait]
    samples: int


def replay_steps(algorithm: Any, comm: Comm, steps_by_rank: list[list[Step]]) -> None:
    """A worker's part in a replay. Its work only takes time, and its arrays have only sizes."""
    overdue: list[Handle] = []  # calls of the last step, for which that did not wait
    for number, step in enumerate(steps_by_rank[comm.rank]):
        current_lane().step = number
        start = comm.time()
        handles = []
        for action in step.actions:
            if isinstance(action, Compute):
                with comm.work(action.phase, action.seconds):
                    pass
            elif isinstance(action, Start):
                handles.append(_start(comm, action, algorithm))
            else:
                with comm.work("wait"):
                    handles[action.call].wait()
        with comm.work("wait"):
            wait_all(overdue)
        calls = [action for action in step.actions if isinstance(action, Start)]
        overdue = [handle for handle, call in zip(handles, calls, strict=True) if not call.is_awaited]
        row = StepRow(comm.rank, number, 0, start, comm.time(), step.samples, float("nan"), float("nan"))
        context_of(comm).recorder.add(row)


def _start(comm: Comm, call: Start, algorithm: Any) -> Handle:
    """A group's collectives take turns on one lane. Each direction between two ranks has its own."""
    group = comm.group(call.group) if call.group else comm
    if call.name not in ("send", "recv"):
        return group.spawn(partial(_collective, group, call, algorithm))
    ends = [group.rank, call.peer] if call.name == "send" else [call.peer, group.rank]
    pair = group.group(ends, "pair")
    return pair.spawn(partial(_message, pair, call))


def _message(pair: Comm, call: Start) -> None:
    with pair.work(call.name, nbytes=call.nbytes):
        if call.name == "send":
            pair.isend(context_of(pair).placeholder(call.nbytes, _VALUE), 1).wait()
        else:
            pair.probe(0).read()


def _collective(comm: Comm, call: Start, algorithm: Any) -> None:
    part_size = -(-call.nbytes // comm.size)
    part = context_of(comm).placeholder(part_size, _VALUE)
    whole = context_of(comm).placeholder(part_size * comm.size, _VALUE)
    ways: dict[str, Callable[[], object]] = {
        "allreduce": partial(comm.allreduce, whole, algorithm),
        "allgather": partial(comm.allgather, part),
        "reduce_scatter": partial(comm.reduce_scatter, whole),
        "broadcast": partial(comm.broadcast, whole, call.peer),
        "reduce": partial(comm.reduce, whole, call.peer),
        "gather": partial(comm.gather, part, call.peer),
        "scatter": partial(comm.scatter, whole, part, call.peer),
        "alltoall": partial(_all_to_all, comm, part),
        "barrier": comm.barrier,
    }
    ways[call.name]()


def _all_to_all(comm: Comm, part: Any) -> None:
    """Ranks may send different amounts. Each is taken to share its own evenly."""
    others = [(comm.rank + hop) % comm.size for hop in range(1, comm.size)]
    with collective(comm, "alltoall", NOTHING) as channel:
        lent = [channel.isend(part, rank) for rank in others]
        for rank in others:
            channel.probe(rank).read()
        wait_all(lent)
