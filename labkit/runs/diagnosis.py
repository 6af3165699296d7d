"""`Diagnosis`: a run's verdict, and the evidence for it."""

from functools import cached_property

import pandas as pd

from labkit.analysis import verdict
from labkit.analysis.evidence import EVIDENCE
from labkit.analysis.steady import SteadyState
from labkit.analysis.validity import caveats
from labkit.errors import ConfigError, check_choice
from labkit.plots.evidence import evidence_figure
from labkit.plots.picture import Picture
from labkit.record.record import Record


class Diagnosis:
    """What `Run.diagnose` returns. Print it to read the whole verdict.

    docs/diagnosis.md says how the verdict is reached, and lists the bottlenecks.
    """

    def __init__(self, record: Record):
        self._steady = SteadyState(record)
        finding = verdict.verdict(self._steady)

        self.bottleneck = finding.bottleneck
        """The name of the main cause, such as `"straggler"`, or None if labkit cannot tell."""

        self.rank = finding.rank
        """The worker or server that is to blame, or None if no single one is."""

        self.stage = finding.stage
        """The stage of a pipeline that is to blame, or the stage of `rank`. Otherwise it is None."""

        self.phase = finding.phase
        """The part of a step in which the time is lost, such as `"data"`, or None."""

        self.speedup = float(finding.speedup)
        """The factor by which the throughput would grow if the main cause were removed."""

        self.sentence = finding.sentence
        """The main cause, in words."""

        self.notes = [*finding.notes, *record.info.limits, *caveats(record.info)]
        """Sentences about lesser causes, and about how far you can trust the verdict."""

        self.warnings = verdict.warnings(self._steady)
        """Sentences about what is wrong with the run's learning, such as a loss that diverges."""

    def __repr__(self) -> str:
        warnings = [f"Warning: {warning}" for warning in self.warnings]
        return "\n".join([self.sentence, *self.notes, *warnings])

    def _repr_html_(self) -> str:
        from labkit.plots.pages import render

        return render("diagnosis.html", diagnosis=self)

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The evidence for the verdict, as a dict of DataFrames. It has only those that suit this run."""
        if self._steady.steps.empty:
            return {}
        tables = {name: evidence.table(self._steady) for name, evidence in EVIDENCE.items()}
        return {name: table for name, table in tables.items() if not table.empty}

    def plot(self, name: str | None = None) -> Picture:
        """Draw the one of the `tables` that has this `name`. With no name, draw them all."""
        clock = self._steady.record.info.clock
        if name is None:
            return evidence_figure(self.tables, clock)
        check_choice("name", name, EVIDENCE)
        if name not in self.tables:
            available = ", ".join(self.tables) or "none"
            raise ConfigError(f"This run has no evidence on {name}; it has {available}.")
        return evidence_figure({name: self.tables[name]}, clock)
