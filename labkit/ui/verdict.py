"""The dashboard's verdict: a sentence under the plots, and a panel with the notes and the evidence."""

import ipywidgets as widgets

from labkit.plots.pages import render
from labkit.runs.run import Run


class Verdict:
    def __init__(self) -> None:
        self.line = widgets.HTML().add_class("labkit-verdict")
        self._notes = widgets.HTML()
        self._charts = widgets.Image(format="png", layout={"width": "100%"}).add_class("labkit-evidence")
        self.evidence = widgets.VBox([self._notes, self._charts])

    def show(self, run: Run | None, with_evidence: bool) -> None:
        """Charts cost more than the verdict does, so they are drawn only while their panel is open."""
        diagnosis = run.diagnose() if run and run._record.count("steps") else None
        self._charts.layout.display = None if diagnosis and diagnosis.tables else "none"
        if diagnosis is None:
            self.line.value = ""
            self._notes.value = "Start a run, or open a saved one."
            return
        self.line.value = render("dashboard/verdict.html", diagnosis=diagnosis)
        self._notes.value = render("dashboard/notes.html", notes=diagnosis.notes)
        if with_evidence and diagnosis.tables:
            self._charts.value = diagnosis.plot().png()
