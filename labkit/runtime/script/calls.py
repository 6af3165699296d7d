"""Comparing the ranks' latest calls to torch.distributed. Ranks of a channel must make the same, in order."""

from collections import Counter, defaultdict
from typing import NamedTuple

from labkit.runtime.script.lines import at
from labkit.runtime.script.protocol import Call, Channel


class Mismatch(NamedTuple):
    """At the same place in a channel, the odd rank made one call and another rank made another."""

    rank: int
    call: Call
    other_rank: int
    other_call: Call


class Calls:
    """`by_rank` lacks the ranks whose calls are not known."""

    def __init__(self, by_rank: dict[int, list[Call]]):
        self._by_rank = by_rank
        self._counts = {
            rank: {call.channel: call.position + 1 for call in calls} for rank, calls in by_rank.items()
        }

    def absent_from(self, call: Call) -> list[int]:
        """The ranks that are known not to have come to this call."""
        known = [rank for rank in call.channel.ranks if rank in self._counts]
        return [rank for rank in known if self._counts[rank].get(call.channel, 0) <= call.position]

    def unanswered(self, rank: int, waits_in: Call | None) -> Call | None:
        """The call that holds this rank up, or will. A send or a receive may be left open on purpose."""
        collectives = [call for call in self._by_rank.get(rank, []) if not call.channel.is_pair]
        candidates = [waits_in, *collectives]
        return next((call for call in candidates if call and self.absent_from(call)), None)

    def mismatch(self) -> Mismatch | None:
        """The first in its channel."""
        places: dict[tuple[int, Channel], dict[int, Call]] = defaultdict(dict)
        for rank, calls in sorted(self._by_rank.items()):
            for call in calls:
                places[call.position, call.channel][rank] = call
        for place in sorted(places):
            if found := _disagreement(places[place]):
                return found
        return None


def _disagreement(calls: dict[int, Call]) -> Mismatch | None:
    """Of calls that belong together, by rank."""
    if len(calls) < 2:
        return None
    if next(iter(calls.values())).channel.is_pair:
        receiver, sender = sorted(calls, key=lambda rank: calls[rank].name == "send")
        fits = calls[sender].nbytes <= calls[receiver].nbytes
        return None if fits else Mismatch(sender, calls[sender], receiver, calls[receiver])

    terms = {rank: (call.name, call.arguments) for rank, call in calls.items()}
    usual, _ = Counter(terms.values()).most_common(1)[0]  # in a tie, the lowest rank's
    odd = [rank for rank in calls if terms[rank] != usual]
    if not odd:
        return None
    other = next(rank for rank in calls if terms[rank] == usual)
    # A rank that is on its way out of an exception is the odd one, whatever its number.
    rank, other = (other, odd[0]) if calls[other].handling else (odd[0], other)
    return Mismatch(rank, calls[rank], other, calls[other])


def described(call: Call) -> str:
    handling = f" while handling {call.handling}" if call.handling else ""
    return f"{call.name}({call.arguments}){at(call.frame)}{handling}"
