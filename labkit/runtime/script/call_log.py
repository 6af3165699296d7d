"""A script's latest calls to torch.distributed, in a file that both its process and its agent map.

Noting a call takes no system call and wakes nobody. And the agent can still read it once the process has
been killed, as gloo does when two ranks' tensors differ in size.
"""

import mmap
import pickle
import struct
from collections import deque
from pathlib import Path

from labkit.runtime.script.protocol import Call, Channel

_SLOTS = 1024  # a ring, in which a new call replaces the oldest
_SLOT_BYTES = 8192  # room for the longest path; most of it is never touched
_NUMBER = struct.Struct("q")
# Where things lie in the file
_COUNT = 0  # of the calls so far
_AWAITED = _NUMBER.size  # the number of the call for which the script is waiting, counted from 1; or 0
_FIRST_SLOT = 2 * _NUMBER.size

_CALLS_KEPT = 64  # of each channel
_CHANNELS_KEPT = 256


class _Mapped:
    def __init__(self, path: Path):
        with open(path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), 0)
        self.count = 0

    def close(self) -> None:
        self._memory.close()

    def _start_of(self, number: int) -> int:
        return _FIRST_SLOT + number % _SLOTS * _SLOT_BYTES


class CallWriter(_Mapped):
    def add(self, call: Call) -> int:
        """Return the call's number. One thread at a time may call this."""
        content = pickle.dumps(call)
        self.count += 1
        start = self._start_of(self.count)
        self._memory[start : start + len(content)] = content
        _NUMBER.pack_into(self._memory, _COUNT, self.count)  # last, so that no call is read half written
        return self.count

    def wait_for(self, number: int) -> None:
        """The script now waits for this call; or with 0, for none."""
        _NUMBER.pack_into(self._memory, _AWAITED, number)


class CallReader(_Mapped):
    """It makes the file."""

    def __init__(self, path: Path):
        with open(path, "wb") as file:
            file.truncate(_FIRST_SLOT + _SLOTS * _SLOT_BYTES)
        super().__init__(path)
        self._by_channel: dict[Channel, deque[Call]] = {}  # the latest to be used comes last

    def catch_up(self) -> None:
        (count,) = _NUMBER.unpack_from(self._memory, _COUNT)
        oldest = max(self.count, count - _SLOTS // 2)  # the writer may be about to replace those before
        for number in range(oldest + 1, count + 1):
            call = self._read(number)
            calls = self._by_channel.pop(call.channel, None) or deque(maxlen=_CALLS_KEPT)
            calls.append(call)
            self._by_channel[call.channel] = calls
        for channel in list(self._by_channel)[:-_CHANNELS_KEPT]:
            del self._by_channel[channel]
        self.count = count

    def latest(self) -> list[Call]:
        return [call for calls in self._by_channel.values() for call in calls]

    def awaited(self) -> Call | None:
        (number,) = _NUMBER.unpack_from(self._memory, _AWAITED)
        is_in_ring = number > max(self.count - _SLOTS // 2, 0)
        return self._read(number) if is_in_ring else None

    def _read(self, number: int) -> Call:
        start = self._start_of(number)
        return pickle.loads(self._memory[start : start + _SLOT_BYTES])  # which stops at the pickle's end
