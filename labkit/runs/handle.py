"""The part of a `Run` that follows and steers it. What starts or resumes a run needs no more than this."""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from labkit.analysis import summary
from labkit.config.deployment import Deployment
from labkit.config.plain import to_plain
from labkit.config.script import Script
from labkit.config.settings import Config
from labkit.errors import ConfigError, RunError
from labkit.record.loading import holds_run
from labkit.record.record import Record
from labkit.runs import exiting
from labkit.runs.changes import after_changes, check_can_change
from labkit.runs.driver import Driver

_SHORT_WAIT = 0.2  # seconds; on Windows, Ctrl-C cannot interrupt a long one


class RunHandle:
    """A run that was loaded has no `driver`."""

    def __init__(self, record: Record, config: Deployment, path: Path | None, driver: Driver | None = None):
        self._record = record
        self._config = config
        self._latest = config  # with the live changes that have been asked for
        self._path = path
        self._driver = driver
        self._results: list[Any] = []  # of a function that `torchrun` runs

    @classmethod
    def _of(cls, other: "RunHandle") -> Self:
        return cls(other._record, other._config, other._path, other._driver)

    def __repr__(self) -> str:
        return f"<Run {self.name}: {summary.headline(self._record)}>"

    @property
    def name(self) -> str:
        """The run's name. Unless you give one, labkit makes it from the time and the store."""
        return self._record.info.name

    @property
    def path(self) -> Path | None:
        """The folder in which the run is saved, or None if it has none."""
        return self._path

    @property
    def config(self) -> Any:
        """The settings with which the run started, as attributes such as `run.config.workers`."""
        return self._config

    @property
    def status(self) -> str:
        """How the run stands: `"queued"`, `"running"`, `"finished"`, `"stopped"` or `"failed"`."""
        return self._record.info.status

    @property
    def error(self) -> RunError | None:
        """The `RunError` that says why the run failed, or None if it has not failed."""
        saved = self._record.info.error
        if saved is None or self._record.info.live:
            return None
        error = RunError(saved["summary"], saved["role"], saved["rank"], saved["traceback"])
        error.run = self
        return error

    def set(self, **changes: Any) -> None:
        """Change `lr`, `batch_size`, `global_batch_size`, `stragglers` or `workers` while the job runs.

        Workers that take their steps together all change at the same step. Asynchronous workers each change
        as soon as they hear. Warm-up and the drops at `lr_epochs` still apply to a new `lr`.

        A new number of `workers` keeps the same global batch, as docs/failures.md#changing-size explains. To
        plan any of these changes before the run starts, use the setting `changes`.
        """
        check_can_change(changes)
        has_settings = isinstance(self._latest, Config | Script)
        if self._driver is None or self._driver.ended.is_set() or not has_settings:
            raise RunError(f"The run is {self.status}, so its settings can no longer change.")
        latest = self._latest = self._with(changes)
        if changes:
            self._driver.change(settings={name: to_plain(getattr(latest, name)) for name in changes})

    def _with(self, changes: dict[str, Any]) -> Deployment:
        """The latest settings with these changes, to which it may add one that follows from them."""
        if isinstance(self._latest, Script):
            if others := changes.keys() - {"stragglers"}:
                raise ConfigError(f"{min(others)} is the script's own affair; only stragglers can change.")
            return self._latest.changed(**changes)
        assert isinstance(self._latest, Config)
        latest = after_changes(self._latest, changes, self._record.info.data.get("train"))
        if "workers" in changes:
            self._check_room(latest)
        return latest

    def _check_room(self, latest: Config) -> None:
        assert self._driver
        runtime = self._driver.runtime
        runtime.check(latest)
        room = runtime.capacity()
        if room is not None and latest.workers > room:
            raise ConfigError(
                f"workers={latest.workers} is more than the {room} that the cluster has room for."
            )

    def stop(self) -> None:
        """Let every worker finish the step that it is on, and save a checkpoint, so you can resume later.

        This returns at once, so call `wait` if you need the result. A step that shows no sign of life is cut
        off, after the time that docs/failures.md#slow-or-dead gives.
        """
        if self._driver:
            self._driver.stop()

    def wait(self, timeout: float | None = None) -> Self:
        """Wait until the run ends, and return it.

        This raises a `RunError` if the run failed, and a `TimeoutError` if it is still going after `timeout`
        seconds. Ctrl-C stops the run as `stop` does, and a second Ctrl-C aborts it.
        """
        with self._stopping_if_interrupted():
            ended = self._wait_for_end(math.inf if timeout is None else timeout)
        if not ended:
            raise TimeoutError(f"The run is still {self.status} after {timeout:g} s.")
        if error := self.error:
            raise error
        return self

    def _check_folder(self) -> None:
        """Call this before reading what a run keeps only on disk."""
        record, folder = self._record, self._path
        is_gone = folder and (not folder.exists() or (self._driver and not holds_run(folder, record.info.id)))
        if is_gone and (lost := record.lose_folder()):
            warnings.warn(f"{folder} has been deleted, and with it {' and '.join(lost)}.", stacklevel=3)

    def _wait_for_end(self, seconds: float) -> bool:
        if self._driver is None:
            return True
        deadline = time.monotonic() + seconds
        while True:
            left = max(deadline - time.monotonic(), 0)
            if self._driver.ended.wait(min(_SHORT_WAIT, left)):
                return True
            if time.monotonic() >= deadline:
                return False

    @contextmanager
    def _stopping_if_interrupted(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM stops the run in good order, before its cluster can be closed."""
        try:
            yield
        except SystemExit:
            exiting.stop_all()
            raise
        except KeyboardInterrupt:
            if self._driver:
                self._driver.stop()
                try:
                    self._wait_for_end(math.inf)
                finally:  # a second Ctrl-C aborts it
                    self._driver.abort()
            raise
