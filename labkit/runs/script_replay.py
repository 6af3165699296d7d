"""Predictions for a script: its recorded steps, run again on the virtual cluster."""

from functools import partial

from labkit.config.script import Script
from labkit.kvstore.server import serve
from labkit.predict.script import ScriptReplay
from labkit.predict.script_steps import replay_steps
from labkit.record.folders import new_run_folder
from labkit.record.journal import Journal
from labkit.runs.attempts import Attempts
from labkit.runs.choices import check_algorithm
from labkit.runs.driver import Driver, new_record
from labkit.runs.handle import RunHandle
from labkit.runs.runtimes import runtime_for
from labkit.runtime.job import Job, pack, pack_program

_WORK_AS_MEASURED = (
    "Work takes as long as it took the script, and only its communication is simulated. A network that you "
    "name has none of the overhead of the script's backend, which matters most for small messages."
)


def start_replay(replay: ScriptReplay, saved: bool) -> RunHandle:
    deployment, algorithm = replay.deployment, replay.settings["algorithm"]
    check_algorithm(algorithm)
    runtime = runtime_for(replay.cluster)
    runtime.check(deployment)
    job = Job(deployment, pack_program(partial(replay_steps, algorithm), serve), data=pack(replay.steps()))

    config = Script.model_construct(**dict(deployment), algorithm=algorithm)
    record = new_record(deployment.name or "replay", config, runtime)
    record.info.limits = [_WORK_AS_MEASURED]
    folder = new_run_folder(record.info.name) if saved else None
    journal = Journal(record, folder) if folder else None
    return RunHandle(record, config, folder, Driver(Attempts(job, []), record, runtime, journal))
