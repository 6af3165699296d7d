"""Matches parcels that have arrived with callers that want them."""

from collections import defaultdict, deque
from collections.abc import Callable

from labkit.comm.endpoint import Parcel

Taker = Callable[[Parcel], None]


class Mailbox:
    """First come, first served, within each message space. The caller does any locking."""

    def __init__(self) -> None:
        self._parcels: defaultdict[str, deque[Parcel]] = defaultdict(deque)
        self._takers: defaultdict[str, deque[tuple[int | None, Taker]]] = defaultdict(deque)

    def put(self, space: str, parcel: Parcel) -> None:
        takers = self._takers[space]
        for place, (source, taker) in enumerate(takers):
            if source is None or source == parcel.source:
                del takers[place]
                taker(parcel)
                return
        self._parcels[space].append(parcel)

    def take(self, space: str, source: int | None, taker: Taker) -> None:
        """Hand `taker` the next parcel from `source`, or from anyone: now, or when it comes."""
        parcels = self._parcels[space]
        for place, parcel in enumerate(parcels):
            if source is None or source == parcel.source:
                del parcels[place]
                taker(parcel)
                return
        self._takers[space].append((source, taker))

    def taker(self, space: str, source: int) -> Taker | None:
        """Who would get a parcel from `source` now."""
        return next((taker for wanted, taker in self._takers[space] if wanted in (None, source)), None)

    def has(self, space: str, source: int) -> bool:
        return any(parcel.source == source for parcel in self._parcels[space])

    def clear(self) -> None:
        self._parcels.clear()
        self._takers.clear()
