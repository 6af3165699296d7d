"""The dashboard's list of saved runs, to reopen and compare."""

from collections.abc import Callable

import ipywidgets as widgets

from labkit.errors import ConfigError, counted
from labkit.record.record import RunInfo
from labkit.record.storage import saved_runs
from labkit.runs.run import Run, load
from labkit.tools.compare import compare

_MOST_LISTED = 200


class SavedRuns:
    """`reopen` puts runs on the plots. `attempt` calls an action, and shows its error if it has one."""

    def __init__(self, reopen: Callable[[list[Run]], None], attempt: Callable[[Callable[[], object]], None]):
        self._list = widgets.SelectMultiple(rows=7, layout={"width": "auto"}).add_class("labkit-saved")
        self._result = widgets.HTML().add_class("labkit-comparison")
        self._open = widgets.Button(description="Open", tooltip="Put the chosen runs on the plots")
        self._compare = widgets.Button(description="Compare", tooltip="Say how they differ from the oldest")
        self._open.on_click(lambda _: attempt(lambda: reopen(self._chosen(1))))
        self._compare.on_click(lambda _: attempt(self._show_comparison))
        hint = widgets.Label("Hold Ctrl or Shift to choose several.")
        self.box = widgets.VBox([self._list, widgets.HBox([self._open, self._compare, hint]), self._result])

    def refresh(self) -> None:
        runs, chosen = saved_runs(_MOST_LISTED), self._list.value
        training = {folder: info for folder, info in runs.items() if "kvstore" in info.settings}
        self._list.options = [(f"{folder.name}: {_gist(info)}", folder) for folder, info in training.items()]
        self._list.value = [folder for folder in chosen if folder in training]

    def _chosen(self, least: int) -> list[Run]:
        """Oldest first."""
        if len(self._list.value) < least:
            raise ConfigError(f"Choose {'a run' if least == 1 else 'two or more runs'} in the list first.")
        return [load(folder) for _, folder in reversed(self._list.options) if folder in self._list.value]

    def _show_comparison(self) -> None:
        self._result.value = compare(*self._chosen(2))._repr_html_()


def _gist(info: RunInfo) -> str:
    settings = info.settings
    return f"{settings['kvstore']}, {counted(settings['workers'], 'worker')}, {info.clock}, {info.status}"
