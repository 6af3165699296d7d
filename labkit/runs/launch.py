"""Starting a training run."""

from typing import Any

from labkit.runs.progress import show_bar
from labkit.runs.run import Run
from labkit.runs.starting import start_run


def launch(*, cluster: Any = None, **settings: Any) -> Run:
    """Start a training run, and return it at once. docs/settings.md lists the settings."""
    return start(settings, cluster)


def train(*, cluster: Any = None, **settings: Any) -> Run:
    """`launch`, show a progress bar, and wait for the end."""
    run = launch(cluster=cluster, **settings)
    show_bar(run)
    return run.wait()


def start(
    settings: dict[str, Any],
    cluster: Any,
    pace: float | None = None,
    after: Run | None = None,
    saved: bool = True,
) -> Run:
    """`launch`, with the options of `start_run` that only labkit's own tools need."""
    return Run._of(start_run(settings, cluster, pace, after, saved))
