"""Run a command in labkit's own environment, building that first if it is missing or out of date.

    python3 env/run.py labkit lab
    python3 env/run.py pytest

The environment is `.venv` in the checkout. It needs only Python and pip's usual index.
The tests and the linters get all that they need, PyTorch included. `sphinx-build` gets what builds the
manual. Other commands get labkit alone.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "env" / "constraints.txt"
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = SCRIPTS / ("python.exe" if os.name == "nt" else "python")
STAMP = VENV / "labkit-stamp"  # the recipe that it was built from, then what was installed
LAB, MANUAL, EVERYTHING = ".", ".[docs]", ".[test,lint]"  # each holds the ones before it
CONTENTS = {LAB: "labkit", MANUAL: "labkit and Sphinx", EVERYTHING: "labkit, its test tools and PyTorch"}
CHECKERS = {"pytest", "ruff", "mypy", "lint-imports"}


def needs(command: "list[str]") -> str:
    """What pip must have installed for this command. `python -m pytest` counts as `pytest`."""
    if len(command) > 1 and ROOT / "tests" in Path(os.path.abspath(command[1])).parents:
        return EVERYTHING  # a script among the tests
    program = command[2] if len(command) > 2 and command[1] == "-m" else command[0]
    if program == "sphinx-build":
        return MANUAL
    return EVERYTHING if program in CHECKERS else LAB


def has(target: str) -> bool:
    targets = list(CONTENTS)
    enough = targets[targets.index(target) :]
    return STAMP.exists() and STAMP.read_text() in [recipe() + each for each in enough]


def recipe() -> str:
    """A digest of all that the environment depends on. It holds absolute paths, so its place counts."""
    files = CONSTRAINTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    return hashlib.sha256(files + repr((str(ROOT), sys.version_info[:2])).encode()).hexdigest()


def is_for_another_python() -> bool:
    """If so it must be emptied: on Windows, pip would keep libraries that were compiled for the other."""
    settings = VENV / "pyvenv.cfg"
    ours = "version = {}.{}.".format(*sys.version_info)
    return STAMP.exists() and settings.exists() and ours not in settings.read_text("utf-8")


def build(target: str) -> None:
    print(f"Installing {CONTENTS[target]} in {VENV}. This takes a few minutes, once.", file=sys.stderr)
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "-c", str(CONSTRAINTS), "-e", target]
    try:
        venv.create(VENV, clear=is_for_another_python(), with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not create {VENV}: {error}\nOn Debian and Ubuntu, install python3-venv.")
    if subprocess.call([str(PYTHON), *install], cwd=ROOT, stdout=sys.stderr):
        sys.exit("pip could not install the environment; its message is above. Run this again to retry.")
    # On every core, where pip would use one. Packages hold some files that are not meant to compile.
    subprocess.call([str(PYTHON), "-m", "compileall", "-qq", "-j0", str(VENV), str(ROOT / "labkit")])
    STAMP.write_text(recipe() + target)


def main(command: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the one file that older Pythons reach)
        sys.exit("labkit needs Python 3.11 or later, and this is " + sys.version.split()[0])
    if not command:
        sys.exit(__doc__)
    if not has(needs(command)):
        build(needs(command))
    os.environ["VIRTUAL_ENV"] = str(VENV)
    os.environ["PATH"] = str(SCRIPTS) + os.pathsep + os.environ.get("PATH", "")
    program = shutil.which(command[0])
    if program is None:
        sys.exit(f"There is no command {command[0]!r} in {SCRIPTS} or on the PATH.")
    if os.name != "nt":
        os.execv(program, [program, *command[1:]])
    # Windows has no exec. Ctrl-C reaches the child too, which decides what it means.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call([program, *command[1:]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
