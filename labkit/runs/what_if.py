"""Predictions: running what `predict` works out, on the virtual cluster."""

import math
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd

from labkit.analysis import summary
from labkit.analysis.steady import SteadyState
from labkit.config.catalog import SPEED_SETTINGS
from labkit.config.cluster import VirtualCluster
from labkit.config.settings import Config
from labkit.errors import ConfigError, OutOfMemory, RunError
from labkit.predict import script
from labkit.predict.changes import changed, without_data
from labkit.predict.fixes import usual_fixes
from labkit.predict.length import Length, length_of
from labkit.predict.measured import fit_bandwidth, replay_of_measured
from labkit.predict.replay import Replay, replay_on
from labkit.predict.script import ScriptReplay
from labkit.record.record import Record
from labkit.runs.defaults import with_defaults
from labkit.runs.handle import RunHandle
from labkit.runs.opening import check_settings_are_known
from labkit.runs.profile import Profile
from labkit.runs.script_replay import start_replay
from labkit.runs.starting import start_run
from labkit.runs.tables import why_sent_whole
from labkit.runtime.virtual.process import spare_processes

_LONGEST_NAME = 100
_AnyReplay = Replay | ScriptReplay
_replays: WeakKeyDictionary[RunHandle, _AnyReplay] = WeakKeyDictionary()  # fitting one takes several runs


def what_if(run: RunHandle, changes: dict[str, Any]) -> RunHandle:
    """Start the run again with these changes."""
    words = ", ".join(f"{name}={value}" for name, value in changes.items() if name != "name")
    name = f"what if {words or 'replayed'}"[:_LONGEST_NAME]
    return _start(_changed(_replay_of(run), {"name": name} | changes), saved=True)


@spare_processes.kept()
def fixes(run: RunHandle) -> pd.DataFrame:
    replay = _replay_of(run)
    before = summary.throughput(_simulate(replay))
    rows = []
    for fix in script.usual_fixes(replay) if isinstance(replay, ScriptReplay) else usual_fixes(replay):
        try:
            after = summary.throughput(_simulate(_changed(replay, fix.changes)))
        except (ConfigError, OutOfMemory):  # it does not go with this run's other settings
            continue
        rows.append((fix.name, after / before, after, fix.changes, fix.catch))
    table = pd.DataFrame(rows, columns=["fix", "speedup", "throughput", "changes", "catch"])
    return table.sort_values("speedup", ascending=False, kind="stable", ignore_index=True)


def _changed(replay: _AnyReplay, changes: dict[str, Any]) -> _AnyReplay:
    return script.changed(replay, changes) if isinstance(replay, ScriptReplay) else changed(replay, changes)


def _start(replay: _AnyReplay, saved: bool) -> RunHandle:
    if isinstance(replay, ScriptReplay):
        return start_replay(replay, saved)
    return _start_training(replay, replay.to_record(), saved)


def _start_training(replay: Replay, kept: dict[str, Any], saved: bool) -> RunHandle:
    """The prediction's record has what is `kept`."""
    settings = _settings_of(replay)
    config = Config.of(**with_defaults(settings))
    if replay.tables and not why_sent_whole(config):
        raise ConfigError(
            f"what_if reads no data, so it cannot tell which rows of {replay.tables[0]} would travel to the "
            "servers. Use labkit.train with a VirtualCluster."
        )
    if config.global_batch_size > (replay.replayed_data.train or math.inf):  # as if the dataset were endless
        return _start_training(without_data(replay), kept, saved)
    if config.epochs and not replay.replayed_data.train:
        raise ConfigError("what_if does not know how long this run's epochs are; limit it with steps=.")

    def start(length: Length, saved: bool) -> RunHandle:
        shortened = settings | length.settings
        return start_run(
            shortened, replay.cluster, saved=saved, replayed_data=length.replayed_data, replayed=kept
        )

    return start(length_of(replay, config, lambda trial: start(trial, saved=False).wait()._record), saved)


def _simulate(replay: _AnyReplay) -> Record:
    return _start(replay, saved=False).wait()._record


def _settings_of(replay: Replay) -> dict[str, Any]:
    model = replay.model
    if not isinstance(model, Profile):  # else it is the user's own
        model = Profile._of(model)
    return replay.settings | {"model": model}


def _replay_of(run: RunHandle) -> _AnyReplay:
    if run not in _replays:
        _check_replayable(run)
        record = run._record
        if record.info.clock == "virtual" and record.info.cluster:  # a mystery hides its cluster
            cluster = VirtualCluster._from_json(record.info.cluster).replace(mtbf=None)
            _replays[run] = replay_on(cluster, record, run.config)
        else:
            _replays[run] = _fitted_replay(SteadyState(record), run.config)
    return _replays[run]


def _fitted_replay(steady: SteadyState, config: Any) -> _AnyReplay:
    is_script = steady.record.info.is_script
    replay = script.replay_of_script(steady) if is_script else replay_of_measured(steady, config)
    fitted = fit_bandwidth(
        replay.cluster, steady, lambda cluster: _simulate(replace(replay, cluster=cluster))
    )
    return replace(replay, cluster=fitted)


def _check_replayable(run: RunHandle) -> None:
    info = run._record.info
    if info.live:
        raise RunError(f"The run is {run.status}; what_if needs one that has ended. Call run.wait() first.")
    if info.is_script and info.clock == "virtual":
        raise ConfigError("This is a prediction for a script. Call what_if on the script's own run.")
    if info.is_script:
        return
    if not isinstance(run.config, Config):
        raise ConfigError("what_if is for training runs, and this one has no steps.")
    check_settings_are_known(run, "what_if")
    was_loaded = run._driver is None
    for name in info.described:
        if was_loaded and name in SPEED_SETTINGS and name not in info.pytorch.get("replay", {}):
            raise ConfigError(f"This run's {name} was your own code, which a saved run does not hold.")
