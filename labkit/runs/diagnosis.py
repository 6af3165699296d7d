"""`Diagnosis`: a run's verdict, and the evidence for it."""

import html
from functools import cached_property

import pandas as pd

from labkit.analysis import verdict
from labkit.analysis.evidence import EVIDENCE
from labkit.analysis.steady import SteadyState
from labkit.errors import ConfigError, check_choice
from labkit.plots.evidence import evidence_figure
from labkit.plots.figure import Picture
from labkit.record.record import Record


class Diagnosis:
    """Made by `Run.diagnose`. docs/diagnosis.md says how it is reached."""

    def __init__(self, record: Record):
        self._steady = SteadyState(record)
        found = verdict.verdict(self._steady)
        self.bottleneck, self.rank, self.phase = found.bottleneck, found.rank, found.phase
        self.speedup = float(found.speedup)
        self.sentence = found.sentence
        self.notes = [*found.notes, *record.info.limits]
        self.warnings = verdict.warnings(self._steady)

    def __repr__(self) -> str:
        return "\n".join([self.sentence, *self.notes, *(f"Warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        first, *rest = map(html.escape, repr(self).splitlines())
        return f"<p><b>{first}</b></p>" + f"<ul>{''.join(f'<li>{line}</li>' for line in rest)}</ul>" * bool(
            rest
        )

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The evidence by name, as far as this run has it."""
        if self._steady.steps.empty:
            return {}
        found = {name: table(self._steady) for name, table in EVIDENCE.items()}
        return {name: table for name, table in found.items() if not table.empty}

    def plot(self, name: str | None = None) -> Picture:
        """One of the `tables` as a chart, or all of them."""
        if name is not None:
            check_choice("name", name, EVIDENCE)
            if name not in self.tables:
                raise ConfigError(
                    f"This run has no evidence on {name}; it has {', '.join(self.tables) or 'none'}."
                )
        tables = {name: self.tables[name]} if name else self.tables
        return evidence_figure(tables, self._steady.record.info.clock)
