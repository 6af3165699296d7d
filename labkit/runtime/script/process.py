"""A script's process, as its agent sees it."""

import codecs
import os
import pickle
import re
import signal
import subprocess
import tempfile
import threading
from collections import deque
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from labkit.runtime.frames import Frame
from labkit.runtime.helper_process import helper_command
from labkit.runtime.script.call_log import CallReader
from labkit.runtime.script.protocol import CALLS_FILE, CRASH_FILE, STDERR_FILE, STDOUT_FILE

_TIME_TO_END = 0.25  # seconds between asking a process to end and killing it
_LAST_WORDS = 2000  # characters
_CRASH_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_SIGNALS = {int(each): each.name for each in signal.Signals}


class ScriptProcess:
    """It starts at once. Whatever becomes of it, call `close`. `options` are for `Popen`."""

    def __init__(self, options: dict[str, Any]):
        self._messages: deque[Any] = deque()
        with ExitStack() as undo:
            self.folder = Path(
                undo.enter_context(tempfile.TemporaryDirectory(prefix="labkit-", ignore_cleanup_errors=True))
            )
            self.calls = CallReader(self.folder / CALLS_FILE)
            undo.callback(self.calls.close)
            self.streams = {
                channel: _Stream(undo.enter_context(open(self.folder / name, "x+b")))
                for channel, name in (("stdout", STDOUT_FILE), ("stderr", STDERR_FILE))
            }
            with open(self.folder / STDERR_FILE, "ab") as stderr:
                command = helper_command("labkit.pytorch.script.main")
                self._process = subprocess.Popen(command, stderr=stderr, **options)
            self._undo = undo.pop_all()
        self._reader = threading.Thread(target=self._read_messages, name="labkit-script", daemon=True)
        self._reader.start()

    def send(self, message: Any) -> None:
        assert self._process.stdin
        with suppress(OSError):  # it has ended, as `has_ended` will show
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def take_messages(self) -> list[Any]:
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def has_ended(self) -> bool:
        """If so, its last messages are there to be taken."""
        if self._process.poll() is None:
            return False
        self._reader.join(_TIME_TO_END)  # a process that it forked may be keeping the pipe open
        return True

    def how_it_ended(self) -> str:
        code = self._process.returncode
        if code >= 0:
            return f"exited with code {code}" if code else ""
        name = _SIGNALS.get(-code, f"signal {-code}")
        return f"was killed by {name}" + (", perhaps for want of memory" if name == "SIGKILL" else "")

    def frames_at_crash(self) -> list[Frame]:
        """The main thread's, outermost first. Python lists that thread last, and its frames the other way."""
        file = self.folder / CRASH_FILE
        stacks = file.read_text("ascii", errors="replace") if file.exists() else ""
        main_thread = stacks.rpartition("(most recent call first)")[2]
        found = _CRASH_FRAME.findall(main_thread)
        return [Frame(_unescaped(path), int(line), function) for path, line, function in reversed(found)]

    def close(self) -> None:
        """End it, and all that it has started."""
        with self._undo:
            try:
                self._process.terminate()
                self._process.wait(_TIME_TO_END)
            except subprocess.TimeoutExpired:
                pass
            finally:
                kill_with_descendants(self._process.pid)
                self._process.wait()
                assert self._process.stdin
                with suppress(OSError):
                    self._process.stdin.close()

    def _read_messages(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._messages.extend(pickle.load(pipe))


class _Stream:
    """A file that the process prints to. Unlike a pipe, it never holds the process up."""

    def __init__(self, file: BinaryIO):
        self.last_words = ""
        self._file = file
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._unfinished = ""

    def read(self, to_the_end: bool) -> str:
        """What is new, in whole lines, so that two ranks' lines are never mixed."""
        text = self._unfinished + self._decoder.decode(self._file.read())
        if to_the_end and text and not text.endswith("\n"):
            text += "\n"
        end = max(text.rfind("\n"), text.rfind("\r"), 0)  # a progress bar starts anew with "\r"
        end += text[end : end + 1] == "\n"
        text, self._unfinished = text[:end], text[end:]
        self.last_words = (self.last_words + text)[-_LAST_WORDS:]
        return text


def kill_with_descendants(pid: int) -> None:
    """The process leads a group of its own, so where there are groups even its orphans are found."""
    with suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                descendant.kill()
    with suppress(OSError, psutil.Error):
        if hasattr(os, "killpg"):
            os.killpg(pid, signal.SIGKILL)
        else:
            psutil.Process(pid).kill()


def _unescaped(path: str) -> str:
    r"""Python's report of a crash is in ASCII.

    >>> _unescaped(r"/home/zo\xeb/train.py")
    '/home/zoë/train.py'
    """
    return re.sub(
        r"\\x([0-9a-f]{2})|\\u([0-9a-f]{4})", lambda found: chr(int(found[1] or found[2], 16)), path
    )
