"""The dashboard: what its buttons and controls do.

Clicks arrive on the kernel's main thread and only ever start, steer or stop a run, so they return at once.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import ipywidgets as widgets
from IPython.display import display

from labkit.config.settings import Config
from labkit.errors import ConfigError, DataError, RunError
from labkit.plots.pages import render
from labkit.runs.defaults import brought_by_model
from labkit.runs.launch import start
from labkit.runs.plan import checked_by_themselves, make_plan
from labkit.runs.profile import Profile
from labkit.runs.run import Run
from labkit.runs.runtimes import runtime_for
from labkit.ui import hints, notebook
from labkit.ui.controls import STRAGGLER, Controls, settings_in
from labkit.ui.history import History
from labkit.ui.models import model_of
from labkit.ui.presets import PRESETS
from labkit.ui.python_line import python_line
from labkit.ui.repeating import as_it_went, can_be_repeated, cluster_for, launched_with
from labkit.ui.saved import SavedRuns
from labkit.ui.toolbar import Toolbar
from labkit.ui.tuning import Tuner
from labkit.ui.unsaved import check_all_at_hand
from labkit.ui.view import View

# A model with steps long enough to see, in several buckets so that overlap shows.
_DEFAULT_JOB = {"model": "mlp-wide", "bucket_mb": 1, "lr": 0.01}
_TIME_LIMIT = 300  # seconds
_PACE = 40  # virtual steps played in a real second
_PROFILE_PACE = 4
_DOUBLE_CLICK = 0.6  # seconds
_OUTPUT_LINES = 8
_PANELS = ("More settings", "Evidence", "Saved runs")
_CLOSED = "This Lab has been closed, or its cell was run again; make a new one."


class _Described(NamedTuple):
    """The run that the Python line is for, and how it was launched."""

    run: Run
    settings: dict[str, Any]
    cluster: Any


class Lab:
    """A dashboard for JupyterLab, with controls and live plots. It takes the settings of `train`.

    If you give it a `run` in place of settings, it shows that run, whether it is going or has ended. It then
    has no controls but Stop.
    """

    def __init__(self, run: Run | None = None, /, *, cluster: Any = None, **settings: Any):
        if run is not None and not isinstance(run, Run):
            raise ConfigError(
                f"Lab takes a run, as in Lab(labkit.load(path)), or settings by name; got {run!r:.80}."
            )
        if run and (cluster is not None or settings):
            raise ConfigError("Lab(run) shows a run that has its settings already, so it takes no others.")
        self._only_shows = run is not None
        self._own_settings = settings = _with_defaults(settings)
        config = Config() if run else make_plan(settings, runtime_for(cluster)).config
        self._history = History()
        self._described: _Described | None = None
        self._started_with: dict[str, Any] = {}  # the controls' values, for the run that is going
        self._started_at = 0.0

        self._controls = Controls()
        self._controls.load(settings_in(config, settings), cluster)
        self._toolbar = Toolbar()
        self._message = widgets.HTML().add_class("labkit-message")
        self._view = View(self._history, self._show_status)
        self._python = widgets.HTML().add_class("labkit-python")
        self._output = widgets.HTML().add_class("labkit-output")
        self._saved = SavedRuns(self._open, self._attempt)
        self._tuner = Tuner(self._say, self._apply_tuned, self._show_error)
        panels = [self._controls.advanced, self._view.verdict.evidence, self._saved.box]
        self._panels = widgets.Accordion(panels, titles=_PANELS)
        self._box = self._lay_out()

        self._connect()
        if run:
            self._hide_controls()
            self._watch(run)
        else:
            self._describe_controls()
            self._view.show_all()
        notebook.when_cell_runs_again(self.close)

    @property
    def runs(self) -> list[Run]:
        """A list of every run that this dashboard has started, with the oldest first."""
        return self._history.all()

    @property
    def run(self) -> Run | None:
        """The latest run, or None if there has been none."""
        return self._history.latest

    def start(self) -> Run:
        """Press the Start button: stop any current run, launch one from the controls, and return it."""
        if self._view.is_closed:
            raise RunError(_CLOSED)
        if self._only_shows:
            raise RunError(
                "This Lab shows a run that it did not start. To start one, make a Lab with no run."
            )
        self._tuner.cancel()
        settings, cluster = self._controls.settings(), self._controls.cluster()
        check_all_at_hand(settings)
        pace = _PROFILE_PACE if isinstance(settings["model"], Profile) else _PACE
        run = start(settings, cluster, pace, after=self._history.live)
        self._described = _Described(run, launched_with(run, settings), cluster)
        self._started_with = self._controls.values()
        self._watch(run)
        self._describe_controls()
        self._started_at = time.monotonic()
        return run

    def stop(self) -> None:
        """Press the Stop button: stop the current run, or the search for the best settings."""
        if self._tuner.is_busy:
            self._tuner.cancel()
            self._describe_controls()
        if run := self._history.live:
            run.stop()

    def close(self) -> None:
        """Stop any run that the dashboard started, and free its widgets and plots. `runs` keeps them all."""
        if not self._only_shows:
            self.stop()
        with self._view.lock:
            if self._view.is_closed:
                return
            self._view.close()
            self._described = None
            self._history.plot([])
            self._history.keep_in_memory(1)
            notebook.close_all(self._box)

    def _ipython_display_(self) -> None:
        if self._view.is_closed:
            print(_CLOSED)
            return
        display(self._box)
        with self._view.lock:
            self._view.snapshot.show(self._view.picture())
        if not self._only_shows:
            runtime_for(self._controls.cluster()).warm_up(hints.ranks_of(self._controls.settings()))

    def _watch(self, run: Run) -> None:
        with self._view.lock:
            self._history.add(run)
            self._view.follow(run)

    def _hide_controls(self) -> None:
        """They stay among its widgets, to be closed with the rest."""
        toolbar = self._toolbar
        for widget in self._controls.main, toolbar.start, toolbar.tune, toolbar.clear, toolbar.preset:
            widget.layout.display = "none"
        notebook.close_all(self._controls.advanced)
        self._panels.children = self._panels.children[1:]
        self._panels.titles = _PANELS[1:]

    def _lay_out(self) -> Any:
        style_sheet = widgets.HTML(render("dashboard/style.html"), layout={"display": "none"})
        rows = [self._controls.main, self._toolbar.box, self._message, self._view.box, self._python]
        rows += [self._output, self._panels, style_sheet]
        return widgets.VBox(rows, layout={"max_width": f"{notebook.WIDTH}px"}).add_class("labkit")

    # What the controls do

    def _connect(self) -> None:
        controls, toolbar = self._controls, self._toolbar
        controls.on(controls.widgets, self._note_change)
        for name in "lr", "batch_size", "workers":
            controls.on([name], partial(self._steer, [name], name, partial(controls.__getitem__, name)))
        controls.on(STRAGGLER, partial(self._steer, STRAGGLER, "stragglers", controls.stragglers))
        controls.on(["kvstore"], self._restart_if_live)
        toolbar.start.on_click(lambda _: self._attempt(self._start_once))
        toolbar.stop.on_click(lambda _: self._attempt(self.stop))
        toolbar.tune.on_click(lambda _: self._attempt(self._tune))
        toolbar.clear.on_click(lambda _: self._attempt(lambda: self._plot_only([])))
        toolbar.preset.observe(lambda _: self._attempt(self._start_preset), "value")
        self._panels.observe(lambda _: self._fill_open_panel(), "selected_index")

    def _attempt(self, action: Callable[[], object]) -> None:
        """A widget's callback has nowhere to raise an error, so show it in the dashboard."""
        try:
            action()
        except (ConfigError, DataError, RunError) as error:
            self._show_error(str(error))

    def _start_once(self) -> None:
        """The second click of a double one comes just as the first has been dealt with."""
        is_just_after = time.monotonic() - self._started_at < _DOUBLE_CLICK
        if not (is_just_after and self._controls.values() == self._started_with):
            self.start()

    def _note_change(self) -> None:
        self._toolbar.preset.value = ""  # whose hint no longer holds
        self._tuner.cancel()
        self._describe_controls()

    def _steer(self, controls: Sequence[str], setting: str, read: Callable[[], Any]) -> None:
        def steer(run: Run) -> None:
            self._checked_controls()
            if read() != getattr(run._latest, setting):
                run.set(**{setting: read()})
            self._controls.show_batch(cast(Config, run._latest))  # which `workers` changes too
            values = self._controls.values()
            self._started_with |= {name: values[name] for name in (*controls, "batch_size")}
            self._describe_controls()

        if run := self._history.live:
            self._attempt(partial(steer, run))

    def _restart_if_live(self) -> None:
        if self._history.live:
            self._attempt(self.start)

    def _start_preset(self) -> None:
        if name := self._toolbar.preset.value:
            _, settings, cluster = PRESETS[name]
            self._controls.load(
                settings | {"model": model_of(settings["model"]), "max_seconds": _TIME_LIMIT}, cluster
            )
            self._history.plot([])  # the scale of another experiment's runs would hide this one
            self.start()

    def _tune(self) -> None:
        if not self._tuner.is_busy:
            self.stop()  # or the run and the trials would slow each other
            check_all_at_hand(settings := self._controls.settings())
            self._tuner.start(settings, self._controls.cluster())

    def _apply_tuned(self, settings: dict[str, Any], cluster: Any, sentence: str) -> None:
        del settings["global_batch_size"]  # which the choice of a batch size keeps
        self._controls.load(settings, cluster)
        self._note_change()
        self._say(sentence)

    def _open(self, runs: list[Run]) -> None:
        """Plot saved runs. Unless one is going, the controls and the Python line become the last one's."""
        self._plot_only(runs)
        if self._history.live:
            return
        run = runs[-1]
        self._toolbar.show_status(run._record)
        self._described = None
        if can_be_repeated(run) and not self._only_shows:
            settings, cluster = launched_with(run, self._own_settings), cluster_for(run)
            self._described = _Described(run, settings, cluster)
            self._controls.load(settings, cluster)
            self._note_change()
        self._show_python(run)

    def _plot_only(self, runs: list[Run]) -> None:
        """Put these runs on the plots. One that is going stays too, and keeps the timeline."""
        with self._view.lock:
            live = self._history.live
            self._history.plot([*runs, live] if live else runs)
            self._view.show_all()

    def _fill_open_panel(self) -> None:
        number = self._panels.selected_index
        panel = None if number is None else self._panels.children[number]
        self._view.wants_charts = panel is self._view.verdict.evidence
        if panel is self._saved.box:
            self._saved.refresh()
        elif self._view.wants_charts:
            self._view.show_verdict()

    # What the dashboard says

    def _describe_controls(self) -> None:
        """Say what follows from the controls as they stand, or what is wrong with them."""

        def describe() -> None:
            settings, cluster = self._controls.settings(), self._controls.cluster()
            config, live = self._checked_controls(), self._history.live
            if "global_batch_size" in settings:
                self._controls.show_batch(config)
            self._toolbar.show_batch(cast(Config, live._latest) if live else config)
            waiting = self._controls.changed_since(self._started_with) if live else []
            preset = self._toolbar.preset.value
            self._say(hints.hint(settings, cluster, self.run, waiting, preset))

        self._attempt(describe)
        self._attempt(self._show_python)

    def _checked_controls(self) -> Config:
        """As far as that can be done without loading any data."""
        check_all_at_hand(settings := self._controls.settings())
        return checked_by_themselves(settings)

    def _say(self, sentence: str) -> None:
        self._message.value = render("dashboard/hint.html", sentence=sentence)
        self._toolbar.stop.disabled = not (self._history.live or self._tuner.is_busy)

    def _show_error(self, sentence: str) -> None:
        self._say("")
        if self._history.live:
            sentence += " The run goes on as it was."
        self._message.value = render("dashboard/error.html", sentence=sentence)

    def _show_python(self, shown: Run | None = None) -> None:
        """The call that repeats the latest run; before there is one, that for the controls."""
        line, note = "", ""
        if self._described:
            run, settings, cluster = self._described
            line, note = python_line("train", as_it_went(run, settings), cluster), hints.on_repeating(run)
        elif not (shown or self._only_shows):
            line = python_line("train", self._controls.settings(), self._controls.cluster())
        self._python.value = render("dashboard/python.html", line=line, note=note)

    def _show_status(self, run: Run) -> None:
        with self._view.lock:
            self._toolbar.show_status(run._record)
            self._toolbar.stop.disabled &= not self._tuner.is_busy
            self._output.value = render("dashboard/output.html", lines=run._record.output[-_OUTPUT_LINES:])
            self._show_python(run)
            if not run._record.info.live and self._panels.selected_index == len(self._panels.children) - 1:
                self._saved.refresh()
            if run.error:
                self._show_error(run.error.summary)
            elif not (run._record.info.live or self._only_shows or self._tuner.is_busy):
                self._describe_controls()


def _with_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    settings = settings | brought_by_model(settings)  # as the controls will give every setting
    defaults: dict[str, Any] = {}
    if not settings.keys() & {"model", "resume"}:
        defaults |= _DEFAULT_JOB
    if callable(settings.get("optimizer")):  # which has a rate of its own
        defaults.pop("lr", None)
    if not settings.keys() & {"epochs", "steps", "max_seconds"}:
        defaults["max_seconds"] = _TIME_LIMIT
    return defaults | settings
