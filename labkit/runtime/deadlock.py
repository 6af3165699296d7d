"""The report of a deadlock: who waits for whom, and where."""

import linecache
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from labkit.comm.addresses import name_of, role_and_rank
from labkit.errors import RunError
from labkit.runtime.frames import Frame

_MOST_LINES = 12


@dataclass
class Stall:
    """A lane that is blocked."""

    address: int
    peer: int | None
    wants: str  # with {} where the peer's name goes
    frame: Frame | None

    def describe(self, finished: set[int], workers: int) -> str:
        peer = "anyone" if self.peer is None else name_of(self.peer, workers)
        text = f"{name_of(self.address, workers)} waits for {self.wants.format(peer)}"
        if frame := self.frame:
            text += f", in {frame.function} at line {frame.line} of {Path(frame.file).name}"
            if source := linecache.getline(frame.file, frame.line).strip():
                text += f": {source}"
        if self.peer in finished:
            text += f" ({peer} has returned)"
        return text


def deadlock(stalls: list[Stall], finished: set[int], workers: int) -> RunError:
    """`finished` are the addresses that have returned. A wait for one is the cause, and comes first."""
    stalls = sorted(
        _worth_showing(stalls, workers), key=lambda each: (each.peer not in finished, each.address)
    )
    first, *others = [stall.describe(finished, workers) for stall in stalls[:_MOST_LINES]]
    if len(stalls) > _MOST_LINES:
        others.append(f"and {len(stalls) - _MOST_LINES} more")
    role, rank = role_and_rank(stalls[0].address, workers)
    return RunError(f"Deadlock: {first}.", role, rank, "\n".join(others))


def _worth_showing(stalls: list[Stall], workers: int) -> list[Stall]:
    by_address = defaultdict(list)
    for stall in stalls:
        by_address[stall.address].append(stall)

    def explains_something(stall: Stall) -> bool:
        """An idle server does not, nor does a lane that waits only for its own rank's other lane."""
        workers_only_wait = stall.address < workers and len(by_address[stall.address]) == 1
        return stall.peer is not None or workers_only_wait

    telling = [stall for stall in stalls if explains_something(stall)]
    telling = telling or [of_one_rank[0] for of_one_rank in by_address.values()]
    in_users_code = [stall for stall in telling if stall.frame and stall.frame.is_users]
    return in_users_code or telling
