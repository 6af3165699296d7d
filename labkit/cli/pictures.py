"""The flag with which a command also draws its result."""

import argparse
from pathlib import Path

from labkit.errors import ConfigError

_SUFFIXES = (".png", ".svg", ".pdf")


def add_plot_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw the result in this PNG, SVG or PDF file"
    )


def check_plot_file(path: Path | None) -> None:
    """Before the work, which may be long."""
    if path and not (path.suffix in _SUFFIXES and path.parent.is_dir()):
        raise ConfigError("--plot should name a .png, .svg or .pdf file, in a folder that exists.")
