"""The dashboard: what its controls do, and when its parts are drawn.

Clicks arrive on the kernel's main thread and only ever start, steer or stop a run, so they return at once.
One thread draws, for as long as a run is live.
"""

import atexit
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import ipywidgets as widgets
from IPython.display import display

from labkit.config.layout import Layout
from labkit.errors import ConfigError, DataError, RunError
from labkit.plots.pages import render
from labkit.runs.defaults import brought_by_model
from labkit.runs.launch import start
from labkit.runs.plan import make_plan
from labkit.runs.profile import Profile
from labkit.runs.run import Run
from labkit.runs.runtimes import runtime_for
from labkit.ui import notebook
from labkit.ui.controls import TIME_LIMIT, Controls
from labkit.ui.frame_budget import FrameBudget
from labkit.ui.history import History
from labkit.ui.plots import Plots
from labkit.ui.presets import PRESETS
from labkit.ui.python_line import python_line
from labkit.ui.saved import SavedRuns
from labkit.ui.steered import as_steered
from labkit.ui.toolbar import Toolbar
from labkit.ui.verdict import Verdict

# A model with steps long enough to see, in several buckets so that overlap shows.
_DEFAULT_JOB = {"model": "mlp-wide", "bucket_mb": 1, "lr": 0.01}
_PACE = 40  # virtual steps played in a real second
_PROFILE_PACE = 4
_POLL_SECONDS = 0.1
_OUTPUT_LINES = 8
_PANELS = ("More settings", "Evidence", "Saved runs")
_CLOSED = "This Lab has been closed, or its cell was run again; make a new one."


class _Launch(NamedTuple):
    settings: dict[str, Any]
    cluster: Any


class Lab:
    """Controls and live plots for training runs. It takes the same settings as `launch`.

    Given a `run`, live or not, it shows that one, and has no controls but Stop.
    """

    def __init__(self, run: Run | None = None, /, *, cluster: Any = None, **settings: Any):
        if run is not None and not isinstance(run, Run):
            raise ConfigError(
                f"Lab takes a run, as in Lab(labkit.load(path)), or settings by name; got {run!r:.80}."
            )
        if run and (cluster is not None or settings):
            raise ConfigError("Lab(run) shows a run that has its settings already, so it takes no others.")
        self._only_shows = run is not None
        settings = _with_defaults(settings)
        config = make_plan(settings, runtime_for(cluster)).config
        self._history = History()
        self._launched: _Launch | None = None  # how the latest run was started
        self._showing = threading.RLock()  # held by whichever thread is changing what the widgets show
        self._closed = False

        self._controls = Controls(config, settings, cluster)
        self._toolbar = Toolbar()
        self._message = widgets.HTML().add_class("labkit-message")
        self._plots = Plots()
        self._verdict = Verdict()
        self._guesses = widgets.HTML().add_class("labkit-guesses")
        self._python = widgets.HTML().add_class("labkit-python")
        self._output = widgets.HTML().add_class("labkit-output")
        self._saved = SavedRuns(self._plot_only, self._attempt)
        self._panels = widgets.Accordion(
            [self._controls.advanced, self._verdict.evidence, self._saved.box],
            titles=_PANELS,
        )
        self._box = self._lay_out()
        self._snapshot = notebook.Snapshot()

        self._connect()
        if run:
            self._hide_controls()
            self._watch(run)
        else:
            self._describe_controls()
        self._draw()
        notebook.when_cell_runs_again(self.close)
        atexit.register(self._finish_frame)

    @property
    def runs(self) -> list[Run]:
        """Every run that this dashboard has started, oldest first."""
        return self._history.all()

    @property
    def run(self) -> Run | None:
        """The latest run."""
        return self._history.latest

    def start(self) -> Run:
        """What the Start button does: stop any current run, and launch one from the controls."""
        if self._closed:
            raise RunError(_CLOSED)
        if self._only_shows:
            raise RunError(
                "This Lab shows a run that it did not start. To start one, make a Lab with no run."
            )
        launch = self._next_launch()
        pace = _PROFILE_PACE if isinstance(launch.settings["model"], Profile) else _PACE
        run = start(launch.settings, launch.cluster, pace, after=self._history.live)
        self._launched = launch
        self._watch(run)
        self._describe_controls()
        return run

    def stop(self) -> None:
        """What the Stop button does."""
        if run := self._history.live:
            run.stop()

    def close(self) -> None:
        """Stop any run that it started, and free the widgets and plots. `runs` still has them all."""
        if not self._only_shows:
            self.stop()
        with self._showing:
            if self._closed:
                return
            self._closed = True
            self._history.plot([])
            self._history.keep_in_memory(1)
            atexit.unregister(self._finish_frame)
            notebook.close_all(self._box)
            del self._plots, self._verdict, self._panels, self._box

    def _ipython_display_(self) -> None:
        if self._closed:
            print(_CLOSED)
            return
        display(self._box)
        self._snapshot.show(self._plots.image.value)
        if not self._only_shows:
            runtime_for(self._controls.cluster()).warm_up(self._ranks())

    def _watch(self, run: Run) -> None:
        self._history.add(run)
        self._show_status(run)
        threading.Thread(target=self._follow, args=(run,), name="labkit-lab", daemon=True).start()

    def _hide_controls(self) -> None:
        """They stay among its widgets, to be closed with the rest."""
        toolbar = self._toolbar
        for widget in self._controls.main, toolbar.start, toolbar.clear, toolbar.preset, self._python:
            widget.layout.display = "none"
        notebook.close_all(self._controls.advanced)
        self._panels.children = self._panels.children[1:]
        self._panels.titles = _PANELS[1:]

    def _lay_out(self) -> Any:
        style_sheet = widgets.HTML(render("dashboard/style.html"), layout={"display": "none"})
        rows = [
            self._controls.main,
            self._toolbar.box,
            self._message,
            self._plots.image,
            self._plots.bar,
            self._verdict.line,
            self._guesses,
            self._python,
            self._output,
            self._panels,
            style_sheet,
        ]
        return widgets.VBox(rows, layout={"max_width": f"{notebook.WIDTH}px"}).add_class("labkit")

    # What the controls do

    def _connect(self) -> None:
        controls = self._controls
        controls.on(controls.widgets, self._describe_controls)
        controls.on(["lr"], lambda: self._steer(lr=controls.rate()))
        controls.on(["batch_size"], lambda: self._steer(batch_size=controls["batch_size"]))
        straggler_controls = ["slow_rank", "slow_phase", "slow_by"]
        controls.on(straggler_controls, lambda: self._steer(stragglers=controls.stragglers()))
        controls.on(["kvstore"], self._restart_if_live)
        self._toolbar.start.on_click(lambda _: self._attempt(self.start))
        self._toolbar.stop.on_click(lambda _: self._attempt(self.stop))
        self._toolbar.clear.on_click(lambda _: self._attempt(lambda: self._plot_only([])))
        self._toolbar.preset.observe(lambda _: self._start_preset(), "value")
        self._panels.observe(lambda _: self._fill_open_panel(), "selected_index")

    def _attempt(self, action: Callable[[], object]) -> None:
        """A widget's callback has nowhere to raise an error, so show it in the dashboard."""
        try:
            action()
        except (ConfigError, DataError, RunError) as error:
            self._show_error(str(error))

    def _steer(self, **changes: Any) -> None:
        if run := self._history.live:
            self._attempt(lambda: run.set(**changes))
            self._show_batch()
            self._show_python()

    def _restart_if_live(self) -> None:
        if self._history.live:
            self._attempt(self.start)

    def _start_preset(self) -> None:
        if name := self._toolbar.preset.value:
            self._controls.load(PRESETS[name].values)
            self._history.plot([])  # the scale of another experiment's runs would hide this one
            self._attempt(self.start)

    def _plot_only(self, runs: list[Run]) -> None:
        """Put these runs on the plots. One that is going stays too, and keeps the timeline."""
        live = self._history.live
        self._history.plot([*runs, live] if live else runs)
        self._draw()
        self._show_verdict()

    def _fill_open_panel(self) -> None:
        if self._is_open(self._saved.box):
            self._saved.refresh()
        elif self._is_open(self._verdict.evidence):
            self._show_verdict()

    def _is_open(self, panel: Any) -> bool:
        return self._panels.selected_index == self._panels.children.index(panel)

    def _next_launch(self) -> _Launch:
        return _Launch(self._controls.settings(), self._controls.cluster())

    def _ranks(self) -> int:
        settings = self._controls.settings()
        return settings["workers"] + settings.get("servers", 0)

    # What the dashboard says

    def _describe_controls(self) -> None:
        """Say what follows from the controls as they stand."""
        self._show_batch()
        self._show_python()
        self._message.value = render("dashboard/hint.html", sentence=self._hint())

    def _hint(self) -> str:
        ranks = self._ranks()
        latest_record = self.run._record if self.run else None
        cores = runtime_for(self._controls.cluster()).cores(latest_record)
        if cores and ranks > cores:
            return (
                f"{ranks} ranks share {cores} cores, so measured times include waiting for a core. "
                "The virtual cluster shows what separate machines would do."
            )
        preset = self._toolbar.preset.value
        return PRESETS[preset].hint if preset else ""

    def _show_error(self, sentence: str) -> None:
        self._message.value = render("dashboard/error.html", sentence=sentence)

    def _show_batch(self) -> None:
        if run := self._history.live:
            config: Any = run._latest
            self._toolbar.show_batch(config.batch_size, config.global_batch_size)
            return
        controls = self._controls
        passes = max(Layout.of(controls.settings(), controls["workers"]).data, 1) * controls["accumulate"]
        global_batch = controls.settings().get("global_batch_size", controls["batch_size"] * passes)
        self._toolbar.show_batch(math.ceil(global_batch / passes), global_batch)

    def _show_python(self) -> None:
        """The call for the latest run as it was last steered; before there is one, for the controls."""
        settings, cluster = self._launched or self._next_launch()
        if run := self.run:
            settings = as_steered(settings, run)
        self._python.value = render("dashboard/python.html", line=python_line("train", settings, cluster))

    def _show_status(self, run: Run) -> None:
        with self._showing:
            self._toolbar.show_status(run._record)
            self._output.value = render("dashboard/output.html", lines=run._record.output[-_OUTPUT_LINES:])
            if not self._only_shows:
                self._show_python()
            if run.error:
                self._show_error(run.error.summary)

    def _show_verdict(self) -> None:
        with self._showing:
            plotted = self._history.plotted
            run = plotted[-1] if plotted else None
            self._verdict.show(run, with_evidence=self._is_open(self._verdict.evidence))

    def _draw(self) -> None:
        with self._showing:
            if run := self._history.live:
                self._show_status(run)
            records = [run._record for run in self._history.plotted]
            self._plots.show(records)
            notes = records[-1].info.data.get("notes", []) if records else []
            self._guesses.value = render("dashboard/guesses.html", notes=notes)

    def _update_snapshot(self) -> None:
        self._snapshot.update(self._plots.image.value)

    # The thread that draws

    def _follow(self, run: Run) -> None:
        """Draw until this run ends or another takes its place. Until it has steps, show only its status."""
        tasks = {
            FrameBudget(interval=0.5, share=0.05): self._draw,
            FrameBudget(interval=1.5, share=0.015): self._show_verdict,
            FrameBudget(interval=10, share=0.002): self._update_snapshot,
        }
        ended = False
        while not ended:
            with suppress(TimeoutError, RunError):
                run.wait(_POLL_SECONDS)
            with self._showing:
                if self._closed or run is not self.run:
                    return
                ended = not run._record.info.live
                has_steps = run._record.count("steps") > 0
                if ended or not has_steps:
                    self._show_status(run)
                for budget, task in tasks.items():
                    if ended or (has_steps and budget.due()):
                        with budget.spending():
                            task()

    def _finish_frame(self) -> None:
        """Wait for the frame being drawn, and allow no more.

        A thread that is inside matplotlib when Python ends aborts the process.
        """
        with self._showing:
            self._closed = True


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | brought_by_model(settings)  # as the controls will give every setting
    defaults: dict[str, Any] = {}
    if not settings.keys() & {"model", "resume"}:
        defaults |= _DEFAULT_JOB
    if callable(settings.get("optimizer")):  # which has a rate of its own
        defaults.pop("lr", None)
    if not settings.keys() & {"epochs", "steps", "max_seconds"}:
        defaults["max_seconds"] = TIME_LIMIT
    return defaults | settings
