"""`Run`: a run that is going, has ended, or has been loaded."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import psutil

from labkit.analysis import summary
from labkit.config.deployment import Deployment
from labkit.config.plain import to_plain
from labkit.config.settings import LIVE_SETTINGS, Config
from labkit.errors import ConfigError, DataError, RunError
from labkit.record.record import Record
from labkit.record.storage import is_run_folder, load_run, save_run
from labkit.record.trace import export_trace
from labkit.runs.driver import Driver

if TYPE_CHECKING:
    import pandas as pd

    from labkit.plots.figure import Picture
    from labkit.runs.diagnosis import Diagnosis

_PathLike = str | os.PathLike[str]


class Run:
    """Made by `launch`, `train` and `load`. Its tables can be read while it runs."""

    def __init__(self, record: Record, config: Deployment, path: Path | None, driver: Driver | None = None):
        self._record = record
        self._config = self._latest = config
        self._path = path
        self._driver = driver

    def __repr__(self) -> str:
        return f"<Run {self.name}: {summary.headline(self._record)}>"

    @property
    def name(self) -> str:
        return self._record.info.name

    @property
    def path(self) -> Path | None:
        """The folder in which it is saved."""
        return self._path

    @property
    def config(self) -> Any:
        """The settings that it started with, as attributes."""
        return self._config

    @property
    def status(self) -> str:
        """One of "queued", "running", "finished", "stopped" and "failed"."""
        return self._record.info.status

    @property
    def error(self) -> RunError | None:
        """Why it failed."""
        if self._record.info.error is None:
            return None
        error = RunError(**self._record.info.error)
        error.run = self
        return error

    @property
    def clock(self) -> str:
        """Whether its times are "measured" or "virtual"."""
        return self._record.info.clock

    @property
    def throughput(self) -> float:
        """Samples a second of the whole job, warm-up steps left out."""
        return summary.throughput(self._record)

    @property
    def accuracy(self) -> float:
        """The last accuracy over the whole validation set, from 0 to 1. NaN if there is none."""
        return summary.accuracy(self._record)

    @property
    def weights(self) -> dict[str, Any]:
        """The final weights by name, as NumPy arrays; their mean, where replicas differ."""
        return {name: array.copy() for name, array in self._record.weights.items()}

    @property
    def steps(self) -> "pd.DataFrame":
        """A row for each step of each worker."""
        return self._record.frame("steps")

    @property
    def spans(self) -> "pd.DataFrame":
        """A row for each phase of work and each transfer."""
        return self._record.frame("spans")

    @property
    def epochs(self) -> "pd.DataFrame":
        """A row for each epoch: its mean training loss, and the validation accuracy at its end."""
        return self._record.frame("epochs")

    @property
    def updates(self) -> "pd.DataFrame":
        """The order in which each shard of an asynchronous store applied its pushes."""
        return self._record.frame("updates")

    @property
    def metrics(self) -> "pd.DataFrame":
        """The numbers that ranks have logged."""
        return self._record.frame("metrics")

    @property
    def changes(self) -> "pd.DataFrame":
        """A row for each live change, with the step and time at which it took effect."""
        import pandas as pd

        changes = self._record.info.changes
        rows = [(c["step"], c["time"], *setting) for c in changes for setting in c["settings"].items()]
        return pd.DataFrame(rows, columns=["step", "time", "setting", "value"])

    def state_dict(self) -> dict[str, Any]:
        """The final weights and buffers as PyTorch tensors, for the module's `load_state_dict`."""
        from labkit.pytorch.weights import as_tensors

        return as_tensors(self.weights)

    def set(self, **changes: Any) -> None:
        """Change `lr`, `batch_size`, `global_batch_size` or `stragglers` in the running job."""
        if fixed := [name for name in changes if name not in LIVE_SETTINGS]:
            raise ConfigError(f"{fixed[0]} cannot change in a running job; {', '.join(LIVE_SETTINGS)} can.")
        if callable(changes.get("lr")):
            raise ConfigError("In a running job, lr can be set to a number but not to a function.")
        if not (self._driver and isinstance(self._latest, Config)) or self._driver.ended.is_set():
            raise RunError(f"The run is {self.status}, so its settings can no longer change.")
        latest = self._latest.changed(**changes)
        check_batch(latest, self._record.info.data.get("train"))
        self._latest = latest
        if changes:
            self._driver.change(settings={name: to_plain(getattr(latest, name)) for name in changes})

    def stop(self) -> None:
        """Have it end at the next step that all workers agree on. This returns at once; `wait` follows."""
        if self._driver:
            self._driver.stop()

    def wait(self, timeout: float | None = None) -> Self:
        """Block until it ends. Raise `RunError` if it failed, or `TimeoutError` if it is still going."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        try:
            # In short waits, since on Windows Ctrl-C cannot interrupt a long one.
            while self._driver and not self._driver.ended.wait(min(0.2, max(deadline - time.monotonic(), 0))):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"The run is still {self.status} after {timeout:g} s.")
        except KeyboardInterrupt:
            self._interrupt()
            raise
        if error := self.error:
            raise error
        return self

    def plot(self) -> "Picture":
        """Throughput, loss and accuracy over time, and a timeline of the last steps."""
        from labkit.plots.figure import RunFigure, timeline_figure

        if not isinstance(self._config, Config):
            return timeline_figure(self._record)
        return RunFigure().draw([self._record])

    def diagnose(self) -> "Diagnosis":
        """Say what limits its speed, and what removing that would gain. It works while the run goes, too."""
        from labkit.runs.diagnosis import Diagnosis

        return Diagnosis(self._record)

    def what_if(self, **changes: Any) -> "Run":
        """Predict its speed with other settings, or a `VirtualCluster`'s. The result is a virtual run."""
        from labkit.runs.what_if import what_if

        return what_if(self, changes)

    def fixes(self) -> "pd.DataFrame":
        """Try the usual remedies with `what_if`, and list them with the best first."""
        from labkit.runs.what_if import fixes

        return fixes(self)

    def export_trace(self, path: _PathLike) -> Path:
        """Write the timeline in the Chrome trace format, for https://ui.perfetto.dev."""
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        export_trace(self._record, path)
        return path

    def save(self, path: _PathLike) -> Path:
        """Write a copy of the run to a new folder."""
        save_run(self._record, path := Path(path).expanduser())
        return path

    def _interrupt(self) -> None:
        """The first Ctrl-C stops the run in good order; a second aborts it."""
        if self._driver:
            self._driver.stop()
            try:
                while not self._driver.ended.wait(0.2):
                    pass
            finally:
                self._driver.abort()


def check_batch(config: Config, samples: int | None) -> None:
    if samples is not None and config.global_batch_size > samples:
        raise ConfigError(
            f"The global batch of {config.global_batch_size} (batch_size={config.batch_size} on each of "
            f"{config.workers} workers) exceeds the {samples} training samples. Use a smaller batch_size."
        )


def load(path: _PathLike) -> Run:
    """Open a saved run, given its folder; or PyTorch traces, MXNet profiles or a Speedometer log."""
    folder = Path(path).expanduser().absolute()
    folder = folder.parent if folder.name == "run.json" else folder
    if folder.exists() and not is_run_folder(folder):
        from labkit.importers import read_outside

        record = read_outside(folder)
        return Run(record, Config.from_json(record.info.settings), None)
    record = load_run(folder)
    info = record.info
    try:
        config = (Config if "kvstore" in info.settings else Deployment).from_json(info.settings)
        abandoned = info.live and _has_died(info.owner)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{folder / 'run.json'} cannot be read: its facts are damaged ({error!r}).") from None
    if abandoned:
        info.status = "failed"
        info.error = RunError("The process that launched this run ended before the run did.").to_json()
    return Run(record, config, folder)


def _has_died(owner: dict[str, Any]) -> bool:
    if owner["host"] != socket.gethostname():
        return False  # there is no telling
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(owner["pid"])
        return abs(process.create_time() - owner["started"]) > 5 or process.status() == psutil.STATUS_ZOMBIE
    return True
