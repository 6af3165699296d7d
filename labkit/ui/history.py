"""The runs that a dashboard has started, and those that its plots show."""

from pathlib import Path

from labkit.runs.run import Run, load

_MOST_PLOTTED = 8


class History:
    """Only the latest few runs stay in memory, so that a dashboard does not grow with use."""

    def __init__(self) -> None:
        self.plotted: list[Run] = []  # the last of them gets the timeline and the verdict
        self._in_memory: list[Run] = []
        self._on_disk: list[Path] = []

    @property
    def latest(self) -> Run | None:
        return self._in_memory[-1] if self._in_memory else None

    @property
    def live(self) -> Run | None:
        """The latest run, if it is queued or running."""
        run = self.latest
        return run if run and run._record.info.live else None

    def all(self) -> list[Run]:
        """Every run, oldest first."""
        return [*map(load, self._on_disk), *self._in_memory]

    def add(self, run: Run) -> None:
        self._in_memory.append(run)
        self.keep_in_memory(_MOST_PLOTTED)
        self.plot([*self.plotted, run])

    def plot(self, runs: list[Run]) -> None:
        """Choose the runs that the plots show."""
        self.plotted = runs[-_MOST_PLOTTED:]

    def keep_in_memory(self, count: int) -> None:
        while len(self._in_memory) > count:
            oldest = self._in_memory.pop(0)
            if oldest.path:
                self._on_disk.append(oldest.path)
