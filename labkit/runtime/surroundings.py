"""Making a process that outlives runs look, for one run, like the caller as it is now.

Between two runs a notebook may change its folder, its import path or its variables, or edit a module.
"""

import importlib
import logging
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field, replace

from labkit.runtime.helper_process import HELPERS_OWN_VARIABLES, import_path
from labkit.runtime.output import capture_output
from labkit.runtime.pickling import uninstalled_modules

_NOT_THE_USERS = ("distributed", "dask", "tornado", "asyncio", "bokeh")  # loggers


@dataclass(frozen=True)
class Surroundings:
    log_levels: dict[str, int] = field(default_factory=dict)  # by logger; the root's name is empty
    folder: str | None = None
    path: list[str] | None = None
    variables: dict[str, str] | None = field(default=None, repr=False)

    @classmethod
    def of_caller(cls) -> "Surroundings":
        loggers = {"": logging.root} | logging.root.manager.loggerDict
        levels = {
            name: logger.level
            for name, logger in loggers.items()
            if isinstance(logger, logging.Logger) and logger.level and not name.startswith(_NOT_THE_USERS)
        }
        return cls(levels, os.getcwd(), import_path(), dict(os.environ))

    def for_other_machines(self) -> "Surroundings":
        """A cluster that the user has set up keeps its own folder, path and variables."""
        return replace(self, folder=None, path=None, variables=None)


@dataclass
class _Imports:
    """The user's modules that earlier runs have imported in this process."""

    where: object = None  # the folder and the path of the last run
    changed_at: dict[str, float | None] = field(default_factory=dict)  # by file; None if it is in doubt
    names: set[str] = field(default_factory=set)


_imports = _Imports()


@contextmanager
def adopted(surroundings: Surroundings) -> Iterator[None]:
    capture_output()
    with ExitStack() as undo:
        undo.enter_context(_logging_at(surroundings.log_levels))
        if surroundings.folder and os.path.isdir(surroundings.folder):
            undo.enter_context(chdir(surroundings.folder))
        if surroundings.path is not None:
            sys.path[:] = surroundings.path
        if surroundings.variables is not None:
            _adopt_variables(surroundings.variables)
        undo.enter_context(_fresh_modules(where=(surroundings.folder, surroundings.path)))
        yield


@contextmanager
def _logging_at(levels: dict[str, int]) -> Iterator[None]:
    usual_levels = {name: logging.getLogger(name).level for name in levels}
    usual_handlers = list(logging.root.handlers)
    for name, level in levels.items():
        logging.getLogger(name).setLevel(level)
    try:
        yield
    finally:
        logging.root.handlers = usual_handlers
        for name, level in usual_levels.items():
            logging.getLogger(name).setLevel(level)


_adopted_variables: set[str] = set()


def _adopt_variables(variables: dict[str, str]) -> None:
    wanted = {name: value for name, value in variables.items() if name not in HELPERS_OWN_VARIABLES}
    for name in _adopted_variables - wanted.keys():
        os.environ.pop(name, None)
    os.environ.update(wanted)
    _adopted_variables.update(wanted)


@contextmanager
def _fresh_modules(where: object) -> Iterator[None]:
    """If any of them has changed, all are forgotten, since they hold each other's old definitions."""
    edited = any(_changed_at(file) != known for file, known in _imports.changed_at.items())
    if edited or where != _imports.where:
        for name in _imports.names:
            sys.modules.pop(name, None)
        _imports.names.clear()
        _imports.changed_at.clear()
    _imports.where = where
    importlib.invalidate_caches()

    before = set(sys.modules)
    began = time.time()
    try:
        yield
    finally:
        for module in uninstalled_modules(sys.modules.keys() - before):
            file = str(module.__file__)
            changed_at = _changed_at(file)
            _imports.names.add(module.__name__)
            _imports.changed_at[file] = changed_at if changed_at < began else None


def _changed_at(file: str) -> float:
    return os.path.getmtime(file) if os.path.exists(file) else -1.0
