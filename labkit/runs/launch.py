"""Starting a training run."""

from typing import Any

from labkit.runs.progress import show_bar
from labkit.runs.run import Run
from labkit.runs.starting import start_run


def launch(*, cluster: Any = None, **settings: Any) -> Run:
    """Start a training run in the background, and return its `Run` at once.

    It takes the same arguments as `train`. While the run goes on, you can read its tables, change it with
    `Run.set`, and end it with `Run.stop`.
    """
    return start(settings, cluster)


def train(*, cluster: Any = None, **settings: Any) -> Run:
    """Train a model, show a progress bar, and return the `Run` when it has ended.

    docs/settings.md lists what you can give it. `cluster` says where the job runs, and without it labkit
    starts a cluster on your machine. If the run fails, this raises a `RunError`.
    """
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
