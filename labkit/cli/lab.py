"""Open JupyterLab on the first notebook. Other options go to JupyterLab."""

import argparse
import os
from importlib import import_module
from pathlib import Path

from labkit.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "For example: labkit lab --no-browser --port 8890"


def main(arguments: argparse.Namespace) -> int:
    first = copy_notebooks(Path("notebooks"))[0]
    # JupyterLab's own token stays on. Its defaults come first, so that the user's options can replace them.
    defaults = {
        "--ip": "127.0.0.1",
        "--LabApp.default_url": f"/lab/tree/{first.as_posix()}",
        "--ServerApp.root_dir": str(Path.cwd()),
    }
    given = {option.partition("=")[0] for option in arguments.for_jupyter}
    options = [f"{name}={value}" for name, value in defaults.items() if name not in given]
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "--allow-root" not in given:  # as in a container
        options.append("--allow-root")
    import_module("jupyterlab.labapp").main([*options, *arguments.for_jupyter])
    return 0


def copy_notebooks(folder: Path) -> list[Path]:
    """Put the course's notebooks in `folder`. One that is there already is the user's, and is left alone."""
    here = Path(__file__).parent
    source = here / "notebooks" if (here / "notebooks").is_dir() else here.parent.parent / "notebooks"
    notebooks = sorted(source.glob("*.ipynb"))
    # pip compiles the sample script as it installs, which leaves a folder among the samples.
    attachments = filter(Path.is_file, [*source.glob("figures/*"), *source.glob("samples/*/*")])
    try:
        for file in [*notebooks, *attachments]:
            if not os.path.lexists(copy := folder / file.relative_to(source)):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"The notebooks cannot be copied to {folder.absolute()} ({error.strerror}). "
            "Run this from a folder that you can write."
        ) from None
    return [folder / notebook.name for notebook in notebooks]
