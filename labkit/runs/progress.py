"""Following a run from a terminal or a cell."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from labkit.analysis import summary
from labkit.errors import RunError
from labkit.runs.run import Run

_REFRESH = 0.25  # seconds


def ticks(run: Run) -> Iterator[None]:
    """Yield a few times a second, and once more when the run has ended."""
    ended = False
    while not ended:
        with suppress(TimeoutError, RunError):
            run.wait(_REFRESH)
        ended = not run._record.info.live
        yield


def progress_bar(total: int, layout: str) -> Any:
    """Where nobody is watching, as in a log file, it draws nothing."""
    from tqdm.auto import tqdm

    watched = "ipykernel" in sys.modules or sys.stderr.isatty()
    return tqdm(total=total, bar_format=layout, disable=not watched)


def show_bar(run: Run) -> None:
    """Return when the run has ended."""
    with (
        run._stopping_if_interrupted(),
        progress_bar(100, "{percentage:3.0f}%|{bar}| {elapsed} {desc}") as bar,
    ):
        for _ in ticks(run):
            if not bar.disable:
                bar.n = int(100 * summary.progress(run._record))
                bar.set_description_str(summary.headline(run._record))
