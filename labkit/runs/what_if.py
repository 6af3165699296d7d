"""Predictions: running what `predict` works out, on the virtual cluster."""

from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from labkit.analysis import summary
from labkit.analysis.steady import SteadyState
from labkit.config.catalog import SPEED_SETTINGS
from labkit.config.settings import Config
from labkit.errors import ConfigError, RunError
from labkit.predict.changes import changed
from labkit.predict.fixes import usual_fixes
from labkit.predict.measured import fit_bandwidth, replay_of_measured
from labkit.predict.replay import Replay, replay_of_virtual
from labkit.record.record import Record
from labkit.runs.handle import RunHandle
from labkit.runs.opening import check_settings_are_known
from labkit.runs.profile import Profile
from labkit.runs.starting import start_run

_LONGEST_NAME = 100
_replays: WeakKeyDictionary[RunHandle, Replay] = WeakKeyDictionary()  # fitting one takes several runs


def what_if(run: RunHandle, changes: dict[str, Any]) -> RunHandle:
    """Start the run again with these changes."""
    replay = changed(_replay_of(run), changes)
    words = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "name")
    name = f"what if {words or 'replayed'}"[:_LONGEST_NAME]
    return start_run({"name": name} | _settings_of(replay), replay.cluster)


def fixes(run: RunHandle) -> pd.DataFrame:
    replay = _replay_of(run)
    before = summary.throughput(_simulate(replay))
    rows = []
    for fix in usual_fixes(replay):
        try:
            after = summary.throughput(_simulate(changed(replay, fix.changes)))
        except ConfigError:  # it does not go with this run's other settings
            continue
        rows.append((fix.name, after / before, after, fix.changes, fix.catch))
    table = pd.DataFrame(rows, columns=["fix", "speedup", "throughput", "changes", "catch"])
    return table.sort_values("speedup", ascending=False, kind="stable", ignore_index=True)


def _simulate(replay: Replay) -> Record:
    return start_run(_settings_of(replay), replay.cluster, saved=False).wait()._record


def _settings_of(replay: Replay) -> dict[str, Any]:
    model = replay.model
    if not isinstance(model, Profile):  # else it is the user's own
        model = Profile._of(model.describe((), 0))
    return replay.settings | {"model": model}


def _replay_of(run: RunHandle) -> Replay:
    if run not in _replays:
        _check_replayable(run)
        record = run._record
        if record.info.clock == "virtual" and record.info.cluster:  # a mystery hides its cluster
            _replays[run] = replay_of_virtual(record, run.config)
        else:
            steady = SteadyState(record)
            _replays[run] = fit_bandwidth(replay_of_measured(steady, run.config), steady, _simulate)
    return _replays[run]


def _check_replayable(run: RunHandle) -> None:
    info = run._record.info
    if info.live:
        raise RunError(f"The run is {run.status}; what_if needs one that has ended. Call run.wait() first.")
    if not isinstance(run.config, Config):
        raise ConfigError("what_if is for training runs, and this one has no steps.")
    check_settings_are_known(run, "what_if")
    was_loaded = run._driver is None
    for name in info.described:
        if was_loaded and name in SPEED_SETTINGS and name not in info.pytorch.get("replay", {}):
            raise ConfigError(f"This run's {name} was your own code, which a saved run does not hold.")
