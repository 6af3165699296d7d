"""The dashboard.

Clicks arrive on the kernel's main thread and only ever start, steer or stop a run, so they return at once.
One thread draws, for as long as a run is live.
"""

import html
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import psutil
from IPython.display import display

from labkit.analysis import summary
from labkit.config.cluster import VirtualCluster
from labkit.errors import ConfigError, DataError, RunError
from labkit.experiment.driver import warm_up
from labkit.experiment.launch import start
from labkit.experiment.plan import make_plan
from labkit.experiment.run import Run, load
from labkit.nn.profile import Profile
from labkit.plots.live import LiveFigure
from labkit.ui.controls import Controls
from labkit.ui.saved import SavedRuns
from labkit.ui.verdict import Verdict

# A model with steps long enough to see, in several buckets so that overlap shows.
_DEFAULTS = {"model": "mlp-wide", "bucket_mb": 1, "lr": 0.01}
_TIME_LIMIT = 300  # seconds
_PACE, _PROFILE_PACE = 40, 4  # virtual steps played in a real second
_CREDIT = 5  # seconds of unused ration that can be saved up
_MOST_OVERLAYS = 8
_HEIGHT = 3.8  # inches


class Lab:
    """Controls and live plots for training runs. It takes the same settings as `launch`."""

    def __init__(self, *, cluster: Any = None, **settings: Any):
        defaults: dict[str, Any] = {} if settings.keys() & {"model", "resume"} else dict(_DEFAULTS)
        if not settings.keys() & {"epochs", "steps", "max_seconds"}:
            defaults["max_seconds"] = _TIME_LIMIT
        settings = defaults | settings
        self._controls = controls = Controls(make_plan(settings, cluster).config, settings, cluster)
        self._runs: list[Run] = []  # the latest few
        self._earlier: list[Path] = []  # the others are on disk
        self._overlays: list[Run] = []
        self._figure = LiveFigure(_HEIGHT)
        self._drawing = threading.RLock()

        self._start = widgets.Button(description="Start", button_style="success", icon="play")
        self._stop = widgets.Button(description="Stop", button_style="danger", icon="stop", disabled=True)
        self._clear = widgets.Button(
            description="Clear", icon="eraser", tooltip="Take earlier runs off the plots"
        )
        for button, action in (
            (self._start, self.start),
            (self._stop, self.stop),
            (self._clear, self._forget),
        ):
            button.layout = {"width": "84px", "flex": "none"}
            button.on_click(lambda _, action=action: self._attempt(action))
        self._progress = widgets.FloatProgress(max=1, layout={"width": "110px", "flex": "none"})
        self._status = widgets.HTML("ready").add_class("labkit-status")
        self._batch = widgets.HTML(layout={"margin": "2px 0 2px auto", "flex": "none"}).add_class(
            "labkit-batch"
        )
        self._message = widgets.HTML().add_class("labkit-message")
        self._image = widgets.Image(format="png", layout={"width": "100%"}).add_class("labkit-plots")
        bar = widgets.HBox([self._start, self._stop, self._clear, self._progress, self._status, self._batch])
        self._verdict = Verdict()
        self._saved = SavedRuns(self._reopen, self._attempt)
        panels = {
            "More settings": controls.advanced,
            "Evidence": self._verdict.evidence,
            "Saved runs": self._saved.box,
        }
        self._panels = widgets.Accordion([*panels.values()], titles=[*panels])
        self._panels.observe(self._unfold, "selected_index")
        parts = [controls.main, bar, self._message, self._image, self._verdict.line, self._panels]
        self._box = widgets.VBox(parts, layout={"max_width": "1100px"})

        controls.on(controls.widgets, self._describe)
        controls.on(["lr"], lambda: self._steer(lr=controls["lr"]))
        controls.on(["batch_size"], lambda: self._steer(batch_size=controls["batch_size"]))
        controls.on(
            ["slow_rank", "slow_phase", "slow_by"], lambda: self._steer(stragglers=controls.stragglers())
        )
        controls.on(["kvstore"], lambda: self._attempt(self.start) if self._live() else None)
        self._describe()
        self._draw()

    @property
    def runs(self) -> list[Run]:
        """Every run that this dashboard has started, oldest first."""
        return [*map(load, self._earlier), *self._runs]

    @property
    def run(self) -> Run | None:
        """The latest run."""
        return self._runs[-1] if self._runs else None

    def start(self) -> Run:
        """What the Start button does: stop any current run, and launch one from the controls."""
        settings = self._controls.settings()
        pace = _PROFILE_PACE if isinstance(settings["model"], Profile) else _PACE
        previous = self._live()
        run = start(settings, self._controls.cluster(), pace, after=previous)
        self._runs.append(run)
        if len(self._runs) > _MOST_OVERLAYS and (oldest := self._runs.pop(0)).path:
            self._earlier.append(oldest.path)
        self._overlays = [*self._overlays, run][-_MOST_OVERLAYS:]
        self._describe()
        self._show_status()
        threading.Thread(target=self._follow, args=(run,), name="labkit-lab", daemon=True).start()
        return run

    def stop(self) -> None:
        """What the Stop button does."""
        if run := self._live():
            run.stop()

    def _ipython_display_(self) -> None:
        display(self._box)
        if self._controls.cluster() is None:
            warm_up(self._ranks())

    def _live(self) -> Run | None:
        return self.run if self.run and self.run._record.facts.live else None

    def _ranks(self) -> int:
        settings = self._controls.settings()
        return settings["workers"] + settings.get("servers", 0)

    def _attempt(self, action: Callable[[], object]) -> None:
        """A widget's callback has nowhere to raise, so show the sentence in place."""
        try:
            action()
        except (ConfigError, DataError, RunError) as error:
            self._say(str(error), "error")

    def _steer(self, **changes: Any) -> None:
        if run := self._live():
            self._attempt(lambda: run.set(**changes))
            self._show_batch()

    def _forget(self) -> None:
        self._overlays = self._overlays[-1:] if self._live() else []
        with self._drawing:
            self._figure = LiveFigure(_HEIGHT)
            self._draw()

    def _reopen(self, runs: list[Run]) -> None:
        """A run that is going stays last, so that it keeps the timeline."""
        self._overlays = [*runs, *filter(None, [self._live()])][-_MOST_OVERLAYS:]
        self._draw()
        self._judge()

    def _unfold(self, _: object) -> None:
        if self._is_open(self._saved.box):
            self._saved.refresh()
        elif self._is_open(self._verdict.evidence):
            self._judge()

    def _is_open(self, panel: Any) -> bool:
        return self._panels.selected_index == self._panels.children.index(panel)

    def _describe(self) -> None:
        """Say what follows from the controls as they stand."""
        self._show_batch()
        ranks, cores = self._ranks(), _cores(self.run, self._controls.cluster())
        crowded = (
            f"{ranks} ranks share {cores} cores, so measured times include waiting for a core. "
            "The virtual cluster shows what separate machines would do."
        )
        self._say(crowded if cores and ranks > cores else "", "warn")

    def _show_batch(self) -> None:
        controls = self._controls
        if run := self._live():
            local, whole = run._latest.batch_size, run._latest.global_batch_size  # type: ignore[attr-defined]
        else:
            passes = controls["workers"] * controls["accumulate"]
            whole = controls.settings().get("global_batch_size", controls["batch_size"] * passes)
            local = math.ceil(whole / passes)
        self._batch.value = f"batch: local <b>{local}</b>, global <b>{whole}</b>"

    def _say(self, sentence: str, level: str) -> None:
        colour = "var(--jp-error-color1, #c00)" if level == "error" else "var(--jp-ui-font-color2, #666)"
        self._message.value = (
            sentence and f'<div style="color: {colour}; line-height: 1.4">{html.escape(sentence)}</div>'
        )

    def _follow(self, run: Run) -> None:
        """Draw until this run ends or another takes its place. Until there are steps, look often."""
        frames, verdicts = _Ration(0.5, 0.05), _Ration(1.5, 0.015)
        while run is self.run:
            with suppress(TimeoutError, RunError):
                run.wait(0.1)
            ended = not run._record.facts.live
            if ended or frames.due():
                with frames.spending() if run._record.count("steps") else nullcontext():
                    self._show_status()
                    if ended or run._record.count("steps"):
                        self._draw()
            if ended or (verdicts.due() and run._record.count("steps")):
                with verdicts.spending():
                    self._judge()
            if ended:
                return

    def _show_status(self) -> None:
        with self._drawing:
            run = self._runs[-1]
            self._status.value = html.escape(summary.headline(run._record))
            self._progress.value = summary.progress(run._record)
            self._stop.disabled = self._live() is None
            if run.error:
                self._say(run.error.summary, "error")

    def _draw(self) -> None:
        with self._drawing:
            self._image.value = self._figure.frame([run._record for run in self._overlays])

    def _judge(self) -> None:
        with self._drawing:
            self._verdict.show(
                self._overlays[-1] if self._overlays else None, self._is_open(self._verdict.evidence)
            )


class _Ration:
    """Spaces a task out, to at least `seconds` apart and at most a `share` of a core. Ranks need the rest."""

    def __init__(self, seconds: float, share: float):
        self._seconds, self._share = seconds, share
        self._next = self._paid_off = 0.0

    def due(self) -> bool:
        return time.monotonic() >= self._next

    @contextmanager
    def spending(self) -> Iterator[None]:
        began, cpu = time.monotonic(), time.thread_time()
        yield
        self._paid_off = max(self._paid_off, began - _CREDIT) + (time.thread_time() - cpu) / self._share
        # A dear turn is paid off over the next few, so that it makes no long pause.
        self._next = began + max(self._seconds, (self._paid_off - began) / 3)


def _cores(run: Run | None, cluster: Any) -> int | None:
    """Those of the real cluster, as far as they are known."""
    if cluster is None:
        return psutil.cpu_count()
    if isinstance(cluster, VirtualCluster) or run is None:
        return None
    return sum(run._record.facts.cluster.get("cores", {}).values())
