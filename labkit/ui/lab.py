"""The dashboard.

Clicks arrive on the kernel's main thread and only ever start, steer or stop a run, so they return at once.
One thread draws, for as long as a run is live.
"""

import atexit
import html
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from labkit.analysis import summary
from labkit.errors import ConfigError, DataError, RunError
from labkit.runs.launch import start
from labkit.runs.plan import make_plan
from labkit.runs.profile import Profile
from labkit.runs.run import Run, load
from labkit.runs.runtimes import runtime_for
from labkit.ui import notebook
from labkit.ui.controls import TIME_LIMIT, Controls
from labkit.ui.frame_budget import FrameBudget
from labkit.ui.plots import Plots
from labkit.ui.presets import PRESETS
from labkit.ui.python_line import python_line
from labkit.ui.saved import SavedRuns
from labkit.ui.verdict import Verdict

# A model with steps long enough to see, in several buckets so that overlap shows.
_DEFAULTS = {"model": "mlp-wide", "bucket_mb": 1, "lr": 0.01}
_PACE, _PROFILE_PACE = 40, 4  # virtual steps played in a real second
_MOST_OVERLAYS = 8
_STYLE = """<style>
.labkit .widget-html-content { line-height: 1.4; align-self: center }
.labkit .widget-readout { min-width: 52px }
.labkit-python code { user-select: all; white-space: pre-wrap; font-size: 12px }
.labkit img { border-radius: 4px }
</style>"""


class Lab:
    """Controls and live plots for training runs. It takes the same settings as `launch`."""

    def __init__(self, *, cluster: Any = None, **settings: Any):
        defaults: dict[str, Any] = {} if settings.keys() & {"model", "resume"} else dict(_DEFAULTS)
        if not settings.keys() & {"epochs", "steps", "max_seconds"}:
            defaults["max_seconds"] = TIME_LIMIT
        settings = defaults | settings
        self._controls = controls = Controls(
            make_plan(settings, runtime_for(cluster)).config, settings, cluster
        )
        self._runs: list[Run] = []  # the latest few
        self._earlier: list[Path] = []  # the others are on disk
        self._overlays: list[Run] = []
        self._launched: tuple[dict[str, Any], Any] | None = None  # the latest run's settings and cluster
        self._showing = threading.RLock()
        self._closed = False
        self._plots, self._verdict, self._snapshot = Plots(), Verdict(), notebook.Snapshot()
        self._saved = SavedRuns(self._reopen, self._attempt)
        self._box = self._lay_out()

        controls.on(controls.widgets, self._describe)
        controls.on(["lr"], lambda: self._steer(lr=controls.rate()))
        controls.on(["batch_size"], lambda: self._steer(batch_size=controls["batch_size"]))
        controls.on(
            ["slow_rank", "slow_phase", "slow_by"], lambda: self._steer(stragglers=controls.stragglers())
        )
        controls.on(["kvstore"], lambda: self._attempt(self.start) if self._live() else None)
        self._describe()
        self._draw()
        notebook.when_cell_runs_again(self.close)
        atexit.register(self._finish_frame)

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
        if self._closed:
            raise RunError("This Lab has been closed, or its cell was run again; make a new one.")
        settings, cluster = self._controls.settings(), self._controls.cluster()
        pace = _PROFILE_PACE if isinstance(settings["model"], Profile) else _PACE
        run = start(settings, cluster, pace, after=self._live())
        self._runs.append(run)
        self._keep_only(_MOST_OVERLAYS)
        self._launched, self._overlays = (settings, cluster), [*self._overlays, run][-_MOST_OVERLAYS:]
        self._describe()
        self._show_status()
        threading.Thread(target=self._follow, args=(run,), name="labkit-lab", daemon=True).start()
        return run

    def stop(self) -> None:
        """What the Stop button does."""
        if run := self._live():
            run.stop()

    def close(self) -> None:
        """Stop any run, and free the widgets and plots. `runs` still has them all."""
        self.stop()
        with self._showing:
            if not self._closed:
                self._closed, self._overlays = True, []
                self._keep_only(1)
                atexit.unregister(self._finish_frame)
                notebook.close_all(self._box)
                del self._plots, self._verdict, self._panels, self._box

    def _ipython_display_(self) -> None:
        if self._closed:
            print("This Lab has been closed, or its cell was run again; make a new one.")
            return
        display(self._box)
        self._snapshot.show(self._plots.image.value)
        runtime_for(self._controls.cluster()).warm_up(self._ranks())

    def _lay_out(self) -> Any:
        self._start = self._button("Start", self.start, button_style="success", icon="play")
        self._stop = self._button("Stop", self.stop, button_style="danger", icon="stop", disabled=True)
        clear = self._button("Clear", self._forget, icon="eraser", tooltip="Take earlier runs off the plots")
        options = {"presets": ""} | {name: name for name in PRESETS}  # a value of None may show as blank
        self._preset = widgets.Dropdown(options=options, layout={"width": "150px", "flex": "none"})
        self._preset.add_class("labkit-preset").observe(self._load_preset, "value")
        self._progress = widgets.FloatProgress(max=1, layout={"width": "60px", "flex": "none"})
        self._status, self._batch, self._message, self._python = (
            widgets.HTML().add_class(f"labkit-{name}") for name in ("status", "batch", "message", "python")
        )
        self._status.value, self._status.layout.flex, self._batch.layout.flex = "ready", "1", "none"
        bar = [self._start, self._stop, clear, self._preset, self._progress, self._status, self._batch]
        panels = {"More settings": self._controls.advanced, "Evidence": self._verdict.evidence}
        panels["Saved runs"] = self._saved.box
        self._panels = widgets.Accordion([*panels.values()], titles=[*panels])
        self._panels.observe(self._unfold, "selected_index")
        parts = [self._controls.main, widgets.HBox(bar), self._message, self._plots.image, self._plots.bar]
        parts += [self._verdict.line, self._python, self._panels, self._snapshot.hider]
        parts.append(widgets.HTML(_STYLE, layout={"display": "none"}))
        return widgets.VBox(parts, layout={"max_width": "1100px"}).add_class("labkit")

    def _button(self, name: str, action: Callable[[], object], **looks: Any) -> Any:
        button = widgets.Button(description=name, layout={"width": "76px", "flex": "none"}, **looks)
        button.on_click(lambda _: self._attempt(action))
        return button

    def _live(self) -> Run | None:
        return self.run if self.run and self.run._record.info.live else None

    def _keep_only(self, count: int) -> None:
        while len(self._runs) > count:
            if path := self._runs.pop(0).path:
                self._earlier.append(path)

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
            self._show_python()

    def _load_preset(self, _: object) -> None:
        if name := self._preset.value:
            self._controls.load(PRESETS[name].values)
            self._overlays = []  # of another experiment, whose scale would hide this one
            self._attempt(self.start)

    def _forget(self) -> None:
        self._reopen([])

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
        self._show_python()
        ranks = self._ranks()
        cores = runtime_for(self._controls.cluster()).cores(self.run._record if self.run else None)
        crowded = (
            f"{ranks} ranks share {cores} cores, so measured times include waiting for a core. "
            "The virtual cluster shows what separate machines would do."
        )
        hint = PRESETS[self._preset.value].hint if self._preset.value else ""
        self._say(crowded if cores and ranks > cores else hint, "hint")

    def _show_batch(self) -> None:
        controls = self._controls
        if run := self._live():
            local, whole = run._latest.batch_size, run._latest.global_batch_size  # type: ignore[attr-defined]
        else:
            passes = controls["workers"] * controls["accumulate"]
            whole = controls.settings().get("global_batch_size", controls["batch_size"] * passes)
            local = math.ceil(whole / passes)
        self._batch.value = f"batch: local <b>{local}</b>, global <b>{whole}</b>"

    def _show_python(self) -> None:
        """For the latest run as it was last steered; before there is one, for the controls."""
        settings, cluster = self._launched or (self._controls.settings(), self._controls.cluster())
        if run := self.run:
            steered = {name: x for name, x in run._latest if x is not getattr(run.config, name)}
            steered = {name: steered[name] for name in ("lr", "batch_size", "stragglers") if name in steered}
            if steered.get("batch_size", run.config.batch_size) != run.config.batch_size:
                settings = {name: x for name, x in settings.items() if name != "global_batch_size"}
            elif "global_batch_size" in settings:
                steered.pop("batch_size", None)
            settings = settings | steered
            if run.status == "stopped" and len(steps := run._record.columns("steps")["step"]):
                settings |= {"steps": int(steps.max()) + 1, "max_seconds": None, "epochs": None}
        self._python.value = f"<code>{html.escape(python_line('train', settings, cluster))}</code>"

    def _say(self, sentence: str, level: str) -> None:
        colour = "var(--jp-error-color1, #c00)" if level == "error" else "var(--jp-ui-font-color1, #666)"
        self._message.value = sentence and f'<div style="color: {colour}">{html.escape(sentence)}</div>'

    def _follow(self, run: Run) -> None:
        """Draw until this run ends or another takes its place. Until there are steps, look often."""
        tasks = {
            FrameBudget(0.5, 0.05): self._draw,
            FrameBudget(1.5, 0.015): self._judge,
            FrameBudget(10, 0.002): lambda: self._snapshot.update(self._plots.image.value),
        }
        ended = False
        while not ended:
            with suppress(TimeoutError, RunError):
                run.wait(0.1)
            with self._showing:
                if self._closed or run is not self.run:
                    return
                ended, begun = not run._record.info.live, run._record.count("steps") > 0
                if ended or not begun:
                    self._show_status()
                for budget, task in tasks.items():
                    if ended or (begun and budget.due()):
                        with budget.spending():
                            task()

    def _finish_frame(self) -> None:
        """And draw no other. A thread that is inside matplotlib when Python ends aborts the process."""
        with self._showing:
            self._closed = True

    def _show_status(self) -> None:
        with self._showing:
            run = self._runs[-1]
            self._status.value = html.escape(summary.headline(run._record))
            self._progress.value = summary.progress(run._record)
            self._stop.disabled = self._live() is None
            self._show_python()
            if run.error:
                self._say(run.error.summary, "error")

    def _draw(self) -> None:
        with self._showing:
            if self._live():
                self._show_status()
            self._plots.show([run._record for run in self._overlays])

    def _judge(self) -> None:
        with self._showing:
            run = self._overlays[-1] if self._overlays else None
            self._verdict.show(run, self._is_open(self._verdict.evidence))
