"""Bytes in flight, as fluid: each flow gets a max-min fair share of the pipes that it passes through.

That is the share which TCP tends to: no flow could go faster without slowing one that is no faster.
Rates change only when a flow starts or ends, and only among flows that are linked by common pipes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from labkit.runtime.virtual.simulator import Simulator

_SAME_INSTANT = 1e-12  # relative; flows that end together must not be told apart by rounding


@dataclass(eq=False, slots=True)
class Pipe:
    capacity: float  # bytes a second
    flows: "dict[_Flow, None]" = field(default_factory=dict)  # a set that keeps its order


@dataclass(eq=False, slots=True)
class _Flow:
    pipes: tuple[Pipe, ...]
    remaining: float  # bytes, as of `since`
    since: float
    arrived: Callable[[], None]
    rate: float = 0.0
    shared_with: "list[_Flow] | None" = None  # the flows whose rates were worked out together with its


class Flows:
    def __init__(self, simulator: Simulator):
        self._simulator = simulator
        self._changed: dict[Pipe, None] = {}

    def start(self, pipes: tuple[Pipe, ...], nbytes: float, arrived: Callable[[], None]) -> None:
        flow = _Flow(pipes, nbytes, self._simulator.now, arrived)
        for pipe in pipes:
            pipe.flows[flow] = None
            self._note_change(pipe)

    def _note_change(self, pipe: Pipe) -> None:
        if not self._changed:
            self._simulator.before_moving_on(self._reshare)
        self._changed[pipe] = None

    def _reshare(self) -> None:
        now = self._simulator.now
        changed, self._changed = self._changed, {}
        seen: set[Pipe] = set()
        for pipe in changed:
            if pipe.flows and pipe not in seen:
                pipes, flows = _linked(pipe, seen)
                for flow in flows:
                    flow.remaining -= flow.rate * (now - flow.since)
                    flow.since, flow.rate, flow.shared_with = now, 0.0, flows
                _share_fairly(pipes)
                first_end = now + min([flow.remaining / flow.rate for flow in flows])
                self._simulator.at(first_end, self._finish, flows)

    def _finish(self, flows: list[_Flow]) -> None:
        if flows[0].shared_with is not flows:
            return  # their rates have changed since this was scheduled
        limit = self._simulator.now * (1 + _SAME_INSTANT)
        for flow in flows:
            if flow.since + flow.remaining / flow.rate <= limit:
                for pipe in flow.pipes:
                    del pipe.flows[flow]
                    self._note_change(pipe)
                flow.shared_with = None
                flow.arrived()


def _linked(first: Pipe, seen: set[Pipe]) -> tuple[list[Pipe], list[_Flow]]:
    """The pipes and flows that can be reached from `first`."""
    pipes, flows = [first], dict[_Flow, None]()
    seen.add(first)
    for pipe in pipes:  # the list grows as it is read
        for flow in pipe.flows:
            if flow not in flows:
                flows[flow] = None
                for other in flow.pipes:
                    if other not in seen:
                        seen.add(other)
                        pipes.append(other)
    return pipes, list(flows)


def _share_fairly(pipes: list[Pipe]) -> None:
    """Fix the rates in the tightest pipe, take them off the other pipes that they use, and repeat."""
    spare = {pipe: pipe.capacity for pipe in pipes}
    unfixed = {pipe: len(pipe.flows) for pipe in pipes}
    while unfixed:
        tightest = min(unfixed, key=lambda pipe: spare[pipe] / unfixed[pipe])
        share = spare[tightest] / unfixed[tightest]
        for flow in tightest.flows:
            if not flow.rate:
                flow.rate = share
                for pipe in flow.pipes:
                    spare[pipe] -= share
                    unfixed[pipe] -= 1
                    if not unfixed[pipe]:
                        del unfixed[pipe]
