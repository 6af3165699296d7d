"""Following a run from a terminal or a cell."""

from collections.abc import Iterator
from contextlib import suppress

from labkit.analysis import summary
from labkit.errors import RunError
from labkit.progress_bars import progress_bar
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


def show_bar(run: Run) -> None:
    """Return when the run has ended."""
    with (
        run._stopping_if_interrupted(),
        progress_bar(total=100, bar_format="{percentage:3.0f}%|{bar}| {elapsed} {desc}") as bar,
    ):
        for _ in ticks(run):
            if not bar.disable:
                bar.n = int(100 * summary.progress(run._record))
                bar.set_description_str(summary.headline(run._record))
