"""Write one self-contained HTML page about a run."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from labkit.errors import ConfigError

if TYPE_CHECKING:
    from labkit.runs.run import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a saved run, or anything else that `labkit diagnose` reads")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="the file to write (default: the run's name with .html, in this folder)",
    )


def main(arguments: argparse.Namespace) -> int:
    from labkit.record.atomic_files import write_atomically
    from labkit.runs.run import load

    run = load(arguments.run)
    name = Path(arguments.run).resolve().name.removesuffix(".json")
    output = arguments.output or Path(f"{name}.html")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, page(run).encode())
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {output} ({error.strerror}).") from None
    print(output)
    return 0


def page(run: "Run") -> str:
    """The report's HTML. Its layout is in plots/templates/report.html."""
    import pandas as pd

    from labkit.analysis import summary
    from labkit.analysis.evidence import EVIDENCE
    from labkit.plots.in_page import timeline_in_page
    from labkit.plots.pages import render, script, style_sheet

    info, diagnosis = run._record.info, run.diagnose()
    hardware = info.cluster if run.clock == "virtual" else {}
    settings = pd.Series(info.settings | hardware, dtype=object).map(str)
    return render(
        "report.html",
        run=run,
        headline=summary.headline(run._record),
        diagnosis=diagnosis,
        timeline=timeline_in_page(run._record, diagnosis),
        script=script("in_report.js"),
        style_sheet=style_sheet(),
        has_servers=bool(info.hosts.get("server")),
        info=info,
        captions={name: evidence.caption for name, evidence in EVIDENCE.items()},
        settings=settings.to_frame(""),
        changes=run.changes,
        format_number=_format_number,
    )


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 1000 else f"{number:.3g}"
