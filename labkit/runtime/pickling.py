"""Pickles that carry the user's own code, which workers may lack or have an old copy of."""

import io
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

_registry_lock = threading.Lock()  # cloudpickle's list of modules to send by value is global


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps each function's file name, which cloudpickle drops, so that tracebacks can show their lines."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            make, arguments = self.dispatch_table[CodeType](obj)
            return _code_from, (obj.co_filename, make, arguments)
        return super().reducer_override(obj)


def pickle_with_users_code(value: Any, pickler: Callable[[io.BytesIO], CodePickler] = CodePickler) -> bytes:
    with _registry_lock:
        registered = cloudpickle.list_registry_pickle_by_value()
        modules = [module for module in _users_modules() if module.__name__ not in registered]
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
        try:
            file = io.BytesIO()
            pickler(file).dump(value)
            return file.getvalue()
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)


def _code_from(file: str, make: Callable[..., CodeType], arguments: tuple[Any, ...]) -> CodeType:
    return make(*arguments).replace(co_filename=file)


def _users_modules() -> list[ModuleType]:
    """The modules that were imported from the working folder or the script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    script_folder = Path(script).absolute().parent if script else Path.cwd()
    users_folders = (str(Path.cwd()), str(script_folder))
    return [
        module
        for module in uninstalled_modules(sys.modules)
        if str(module.__file__).startswith(users_folders)
    ]


def uninstalled_modules(names: Iterable[str]) -> list[ModuleType]:
    """Of the imported modules with these names, those that are the user's own source files."""
    standard_library = (str(Path(sys.base_prefix, "lib")), str(Path(sys.base_prefix, "Lib")))
    found = []
    is_installed = cache(_is_installed)
    for name in list(names):
        module = sys.modules.get(name)
        if type(module) is not ModuleType:  # a lazy module would load itself if it were looked at
            continue
        file = vars(module).get("__file__") or ""
        installed = file.startswith(standard_library) or "-packages" in file  # as in a venv in that folder
        alias = module.__name__ != name
        package = name.partition(".")[0]
        if file.endswith(".py") and not (installed or alias or package == "labkit" or is_installed(package)):
            found.append(module)
    return found


def _is_installed(package: str) -> bool:
    """Whether pip put it where it is, as `pip install --target libs` does. It then lists its files."""
    module = sys.modules.get(package)
    place = Path(next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None) or "")
    for distribution in metadata.distributions(path=[str(place.parent)]):
        record = distribution.read_text("RECORD") or ""
        if any(line.startswith((f"{package}/", f"{package}.py,")) for line in record.splitlines()):
            return True
    return False
