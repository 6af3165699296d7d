"""Names that have moved since a release, kept working at their old places. Nothing in labkit uses these.

The course's notebooks also import a few private classes and functions, to show their source, and
tests/test_released.py lists them. Students keep copies, so add those here if they ever move.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# An old module, and the public names that it held. Each is now what `labkit` gives by that name.
MOVED: dict[str, list[str]] = {
    "labkit.experiment": [],
    "labkit.experiment.bench": ["bench"],
    "labkit.experiment.calibrate": ["calibrate"],
    "labkit.experiment.check": ["check"],
    "labkit.experiment.compare": ["compare"],
    "labkit.experiment.launch": ["launch", "train"],
    "labkit.experiment.lessons": ["exercise", "mystery"],
    "labkit.experiment.run": ["Run", "load"],
    "labkit.experiment.spmd": ["spmd"],
    "labkit.experiment.sweep": ["sweep"],
    "labkit.kvstore.compressors": ["Compressor"],
    "labkit.nn.profile": ["Profile"],
}


class _OldModules:
    """An importer that makes each old module when it is first asked for."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in MOVED:
            return None
        loader: Any = self
        return ModuleSpec(name, loader, is_package=not MOVED[name])

    def create_module(self, spec: ModuleSpec) -> None:
        """None asks for an ordinary one."""

    def exec_module(self, module: ModuleType) -> None:
        for name in MOVED[module.__name__]:
            setattr(module, name, getattr(import_module("labkit"), name))


def keep_old_names() -> None:
    sys.meta_path.insert(0, _OldModules())  # first, as an old checkout leaves empty folders by these names
