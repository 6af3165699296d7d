"""The program of a script's process. It runs the script as Python would, and says how that ended."""

import atexit
import faulthandler
import os
import pickle
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import util
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle

from labkit.pytorch.script.link import Link
from labkit.pytorch.script.own_comm import connect
from labkit.pytorch.script.steering import Steering
from labkit.runtime.frames import Frame, frames_of
from labkit.runtime.script.protocol import CRASH_FILE, Command, Exit, Outcome

if TYPE_CHECKING:
    from labkit.pytorch.script.watcher import Watcher


class _Process:
    def __init__(self) -> None:
        self._link = Link()
        self._steering = Steering(self._link)
        self._pid = os.getpid()
        self._watcher: Watcher | None = None
        self._result = b""
        self._exit: Exit | None = None
        self._exit_at_once = os._exit

    def run(self) -> None:
        start = self._link.start
        self._link.open(self._steering.receive)
        self._comm = connect(self._link, on_error=self._fail)
        faulthandler.enable(os.open(start.shared_folder / CRASH_FILE, os.O_WRONLY | os.O_CREAT))
        sys.meta_path.insert(0, _AfterImport("torch", self._watch))
        os._exit = self._on_os_exit  # type: ignore[assignment]
        atexit.register(self._finish)  # before the script's own, so it comes after them
        try:
            self._result = _run(start.command)
        except SystemExit as exit_:
            self._ended(_trouble_of(exit_.code), frames_of(exit_))
        except KeyboardInterrupt as interrupt:
            self._ended("was interrupted", frames_of(interrupt))
        except BaseException as error:
            self._fail(error)

    def _watch(self) -> None:
        from labkit.pytorch.script.watcher import Watcher

        self._watcher = Watcher(self._link, self._steering, self._comm, on_error=self._fail)

    def _fail(self, error: BaseException) -> None:
        reason = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
        details = "".join(traceback.format_exception_only(error))
        if cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
            details += "\nIt came of this:\n" + "".join(traceback.format_exception(cause))
        frames = frames_of(error)
        if isinstance(error, SyntaxError) and error.filename:
            frames.append(Frame(error.filename, error.lineno or 0, "<module>"))
        self._ended(f"failed with {reason.splitlines()[0].rstrip('.')}", frames, details)

    def _ended(self, trouble: str, frames: list[Frame], details: str = "") -> None:
        """Trouble is told at once, as the script's threads and `atexit` functions may hang."""
        if os.getpid() != self._pid or self._exit:  # as in a process that the script has forked
            return
        was_stopped = self._steering.has_stopped
        if was_stopped and not details:  # however it then exits, unless by an exception of its own
            trouble = ""
        self._exit = Exit(self._link.start.rank, self._link.time(), trouble, frames, details, was_stopped)
        if trouble:
            if self._watcher:
                self._watcher.write_last_rows(failed=True)
            self._link.post(self._exit)
            self._link.flush()

    def _finish(self) -> None:
        if os.getpid() != self._pid:
            return
        self._ended("", [])
        if self._exit and not self._exit.trouble:
            weights = {}
            if self._watcher:
                self._watcher.write_last_rows(failed=False)
                weights = self._watcher.weights()
            self._link.post(Outcome(self._result, weights))
            self._link.post(self._exit)
            self._link.flush()
        self._link.may_leave.wait()

    def _on_os_exit(self, code: int) -> NoReturn:
        """`os._exit` raises nothing, so this is the only chance to learn its line."""
        stack = traceback.extract_stack()[:-1]
        self._ended(_trouble_of(code), [Frame(each.filename, each.lineno or 0, each.name) for each in stack])
        self._finish()
        self._exit_at_once(code)


def _run(command: Command) -> bytes:
    """Return a function's result, pickled."""
    # Pickle looks for the script's classes in this module, even after the script has ended.
    main = sys.modules["__main__"] = ModuleType("__main__")
    if command.function:
        sys.argv = [""]
        function, args = pickle.loads(command.function)
        if getattr(function, "__module__", "") == "__main__":  # it is from a cell
            vars(main).update(getattr(function, "__globals__", {}))
        return cloudpickle.dumps(function(*args))
    sys.argv = [command.file or command.module, *command.args]
    if command.file:
        sys.path.insert(0, os.path.dirname(os.path.realpath(command.file)))
        main.__file__ = command.file
        exec(compile(Path(command.file).read_bytes(), command.file, "exec", dont_inherit=True), vars(main))
    else:
        sys.path.insert(0, os.getcwd())
        vars(main).update(runpy.run_module(command.module, run_name="__main__", alter_sys=True))
    return b""


def _trouble_of(code: object) -> str:
    if code is None or code == 0:
        return ""
    return f"exited with code {code}" if isinstance(code, int) else f"exited with the message {str(code)!r}"


class _AfterImport:
    """Calls `then` as soon as a module has been imported.

    A script may set variables, such as OMP_NUM_THREADS, that PyTorch reads as it loads. So we must not load
    it first.
    """

    def __init__(self, name: str, then: Callable[[], None]):
        self._name = name
        self._then = then
        self._is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


if __name__ == "__main__":
    _Process().run()
