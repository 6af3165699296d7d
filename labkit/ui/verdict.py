"""The dashboard's verdict: a sentence under the plots, and a panel with the notes and the evidence."""

from html import escape

import ipywidgets as widgets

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
            self.line.value, self._notes.value = "", "Start a run, or open a saved one."
            return
        label = f"<b>{diagnosis.bottleneck.title()}:</b> " if diagnosis.bottleneck else ""
        warnings = "".join(f"<br><b>Warning:</b> {escape(warning)}" for warning in diagnosis.warnings)
        self.line.value = label + escape(diagnosis.sentence) + warnings
        self._notes.value = "<br>".join(map(escape, diagnosis.notes))
        if with_evidence and diagnosis.tables:
            self._charts.value = diagnosis.plot().png()
