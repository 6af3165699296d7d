"""Matches messages that have arrived with the receivers that want them."""

from collections import defaultdict, deque
from collections.abc import Callable

from labkit.comm.endpoint import RawMessage

Receiver = Callable[[RawMessage], None]


class Mailbox:
    """First come, first served, within each message space. The caller does any locking."""

    def __init__(self) -> None:
        self._messages: defaultdict[str, deque[RawMessage]] = defaultdict(deque)
        # Each receiver is listed with the source that it wants, or None for any.
        self._receivers: defaultdict[str, deque[tuple[int | None, Receiver]]] = defaultdict(deque)

    def put(self, space: str, message: RawMessage) -> None:
        receivers = self._receivers[space]
        for position, (source, receiver) in enumerate(receivers):
            if source is None or source == message.source:
                del receivers[position]
                receiver(message)
                return
        self._messages[space].append(message)

    def take(self, space: str, source: int | None, receiver: Receiver) -> None:
        """Hand `receiver` the next message from `source`, or from anyone: now, or when it comes."""
        messages = self._messages[space]
        for position, message in enumerate(messages):
            if source is None or source == message.source:
                del messages[position]
                receiver(message)
                return
        self._receivers[space].append((source, receiver))

    def next_receiver(self, space: str, source: int) -> Receiver | None:
        """Who would get a message from `source` now."""
        for wanted, receiver in self._receivers[space]:
            if wanted in (None, source):
                return receiver
        return None

    def has(self, space: str, source: int) -> bool:
        return any(message.source == source for message in self._messages[space])

    def clear(self) -> None:
        self._messages.clear()
        self._receivers.clear()
