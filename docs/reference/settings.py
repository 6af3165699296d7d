"""The tables of settings.md: the settings of a run, and the arguments of a class such as `VirtualCluster`."""

import json
import pkgutil

from labkit.config.catalog import SETTINGS, Setting
from labkit.runs.choices import choices_of
from reference.docstrings import as_markdown, members_of
from reference.markdown import table


def settings(*groups: str) -> str:
    """Those of the groups with these titles, or all."""
    chosen = [setting for setting in SETTINGS.values() if setting.group in groups or not groups]
    rows = [(f"`{setting.name}`", setting.default_in_words, _meaning(setting)) for setting in chosen]
    return table(["Setting", "Default", "Meaning"], rows)


def arguments(path: str) -> str:
    """Each field of a pydantic class, by the docstring under it."""
    kind = pkgutil.resolve_name(path)
    rows = []
    for name, field in kind.model_fields.items():
        default = field.get_default(call_default_factory=True)
        shown = "" if default in (None, (), {}) else f"`{json.dumps(default)}`"
        rows.append((f"`{name}`", shown, as_markdown(members_of(kind)[name]).removesuffix(".")))
    return table(["Argument", "Default", "Meaning"], rows)


def _meaning(setting: Setting) -> str:
    choices = ", ".join(f'`"{choice}"`' for choice in choices_of(setting.name))
    return f"{setting.about.meaning}. Choices: {choices}" if choices else setting.about.meaning
