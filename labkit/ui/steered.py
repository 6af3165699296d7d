"""The settings that would repeat a run which was steered, or stopped, from the dashboard."""

from typing import Any

from labkit.runs.run import Run

_STEERABLE = ("lr", "batch_size", "stragglers")


def as_steered(launched_with: dict[str, Any], run: Run) -> dict[str, Any]:
    """The settings that a run was launched with, and over them the latest value of each live change."""
    changes = {}
    for name in _STEERABLE:
        latest = getattr(run._latest, name)
        if latest is not getattr(run.config, name):
            changes[name] = latest
    settings = launched_with | changes

    if "global_batch_size" in settings:  # a call may give only one of the two sizes
        batch_changed = changes.get("batch_size", run.config.batch_size) != run.config.batch_size
        settings.pop("global_batch_size" if batch_changed else "batch_size", None)

    steps = run._record.columns("steps")["step"]
    if run.status == "stopped" and len(steps):
        settings |= {"steps": int(steps.max()) + 1, "max_seconds": None, "epochs": None}
    return settings
