"""A script's end of the pipes to its agent."""

import os
import pickle
import queue
import shutil
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from labkit.runtime.execution import Change
from labkit.runtime.helper_process import take_pipes
from labkit.runtime.script.lines import scripts_line
from labkit.runtime.script.process import kill_with_descendants
from labkit.runtime.script.protocol import LEAVE, STDOUT_FILE, Note, Position, Start

_REPORT_INTERVAL = 0.25  # seconds


class Link:
    """Any thread may post a message. They go in batches, so that the script never waits for its agent."""

    def __init__(self) -> None:
        self.start: Start = pickle.load(sys.stdin.buffer)  # the agent sends no more until it hears from us
        with open(self.start.shared_folder / STDOUT_FILE, "ab") as stdout:
            self._from_agent, self._to_agent = take_pipes(stdout.fileno())
        self.step = -1  # the one that the script is on
        self.contacts: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.may_leave = threading.Event()
        self._outbox: deque[Any] = deque()
        self._said: set[Any] = set()
        self._sending = threading.Lock()

    def open(self, on_change: Callable[[Change], None]) -> None:
        threading.Thread(target=self._listen, args=(on_change,), name="labkit-listener", daemon=True).start()
        threading.Thread(target=self._report, name="labkit-reporter", daemon=True).start()

    def time(self) -> float:
        """On the run's clock."""
        return time.perf_counter() - self.start.origin

    def post(self, message: Any) -> None:
        self._outbox.append(message)

    def post_once(self, message: Any) -> None:
        if message not in self._said:
            self._said.add(message)
            self.post(message)

    def note(self, sentence: str) -> None:
        self.post_once(Note(sentence))

    def flush(self) -> None:
        with self._sending, suppress(OSError):  # if the agent is gone, `_listen` ends this process
            pickle.dump([self._outbox.popleft() for _ in range(len(self._outbox))], self._to_agent)
            self._to_agent.flush()

    def _report(self) -> None:
        main_thread = threading.main_thread().ident or 0
        while not self.may_leave.wait(_REPORT_INTERVAL):
            self.post(Position(self.step, scripts_line(sys._current_frames().get(main_thread))))
            self.flush()

    def _listen(self, on_change: Callable[[Change], None]) -> None:
        try:
            while (change := pickle.load(self._from_agent)) != LEAVE:
                if "contacts" in change:
                    self.contacts.put(change["contacts"])
                else:
                    on_change(change)
        except (EOFError, OSError, pickle.UnpicklingError):  # the Dask worker has died
            shutil.rmtree(self.start.shared_folder, ignore_errors=True)
            kill_with_descendants(os.getpid())
        self.may_leave.set()
