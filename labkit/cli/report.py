"""Write one self-contained HTML page about a run."""

import argparse
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING

from labkit.errors import ConfigError

if TYPE_CHECKING:
    import pandas as pd

    from labkit.runs.run import Run

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; font-size: 13px; }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd; overflow-wrap: anywhere; }
pre { white-space: pre-wrap; }
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help="a saved run, or anything else that `labkit diagnose` reads")
    parser.add_argument("-o", "--output", type=Path, help="the page; by default NAME.html in this folder")


def main(arguments: argparse.Namespace) -> int:
    from labkit.record.storage import write_atomically
    from labkit.runs.run import load

    run = load(arguments.run)
    output = arguments.output or Path(f"{Path(arguments.run).resolve().name.removesuffix('.json')}.html")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(output, page(run).encode())
    except OSError as error:
        raise ConfigError(f"The report cannot be written to {output} ({error.strerror}).") from None
    print(output)
    return 0


def page(run: "Run") -> str:
    import pandas as pd

    from labkit.analysis import summary
    from labkit.analysis.evidence import EVIDENCE

    info, diagnosis = run._record.info, run.diagnose()
    parts = [f"<h1>{escape(run.name)}</h1><p>{escape(summary.headline(run._record))}</p>"]
    if run.error:
        parts.append(f"<pre>{escape(run.error.summary)}</pre>")
    parts += [diagnosis._repr_html_(), run.plot().html()]
    if diagnosis.tables:
        parts += [f"<h2>Evidence</h2><p>Times are {run.clock} seconds a step.</p>", diagnosis.plot().html()]
    for name, table in diagnosis.tables.items():
        parts += [f"<h3>{name.title()}</h3><p>{escape(EVIDENCE[name].__doc__ or '')}</p>", _table(table)]
    settings = info.settings | (info.cluster if run.clock == "virtual" else {})
    parts += ["<h2>Settings</h2>", _table(pd.Series(settings, dtype=object).map(str).to_frame(""))]
    if info.changes:
        parts += ["<h2>Live changes</h2>", _table(run.changes)]
    head = f'<meta charset="utf-8"><title>{escape(run.name)}</title><style>{_STYLE}</style>'
    return (
        f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{chr(10).join(parts)}\n</body></html>\n'
    )


def _table(table: "pd.DataFrame") -> str:
    return table.to_html(border=0, na_rep="", float_format=lambda x: f"{x:,.0f}" if x >= 1e3 else f"{x:.3g}")
