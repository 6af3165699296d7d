"""Run a command in labkit's own environment, building that first if it is missing or out of date.

    python3 env/run.py labkit lab
    python3 env/run.py pytest

The environment is `.venv` in the checkout. It needs only Python and pip's usual index.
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
STAMP = VENV / "labkit-stamp"


def recipe() -> str:
    """A digest of all that the environment depends on. It holds absolute paths, so its place counts."""
    files = CONSTRAINTS.read_bytes() + (ROOT / "pyproject.toml").read_bytes()
    return hashlib.sha256(files + repr((str(ROOT), sys.version_info[:2])).encode()).hexdigest()


def build() -> None:
    print(f"Building the environment in {VENV}. This takes a minute or two, once.", file=sys.stderr)
    install = ["-m", "pip", "install", "--quiet", "-c", str(CONSTRAINTS), "-e", ".[test,lint]"]
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not create {VENV}: {error}\nOn Debian and Ubuntu, install python3-venv.")
    if subprocess.call([str(SCRIPTS / "python"), *install], cwd=ROOT, stdout=sys.stderr):
        sys.exit("pip could not install the environment; its message is above. Run this again to retry.")
    STAMP.write_text(recipe())


def main(command: "list[str]") -> int:
    if sys.version_info < (3, 11):  # noqa: UP036 (this is the one file that older Pythons reach)
        sys.exit("labkit needs Python 3.11 or later, and this is " + sys.version.split()[0])
    if not command:
        sys.exit(__doc__)
    if not STAMP.exists() or STAMP.read_text() != recipe():
        build()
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
