"""Running a user's torch.distributed script, unedited, on Dask workers."""

import os
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

from labkit.config.cluster import VirtualCluster
from labkit.config.deployment import Deployment
from labkit.config.script import Script
from labkit.errors import ConfigError
from labkit.kvstore.server import serve
from labkit.record.journal import Journal
from labkit.runs.choices import check_algorithm
from labkit.runs.driver import Driver, new_record
from labkit.runs.run import Run
from labkit.runs.runtimes import runtime_for
from labkit.runs.script_attempts import ScriptAttempts
from labkit.runs.starting import name_and_folder
from labkit.runtime.job import Job, pack, pack_program
from labkit.runtime.script.agent import run_script
from labkit.runtime.script.environment import callers_variables
from labkit.runtime.script.protocol import Command

_REPORT_INTERVAL = 1.0  # seconds; seldom, so that watching takes little from the script's cores


def torchrun(
    script: str | os.PathLike[str] | Callable[..., Any], /, *args: Any, cluster: Any = None, **settings: Any
) -> Run:
    """Start your own PyTorch script on every worker, as torchrun would, and return the `Run` at once.

    `script` is a path or a function. `args` are the script's command line, given one by one, or the
    function's arguments. docs/torchrun.md#settings lists the other arguments.
    """
    if isinstance(cluster, VirtualCluster):
        raise ConfigError(
            "A script cannot run on a virtual cluster. Run it for a few steps on a real one, and then call "
            "run.what_if(cluster=..., workers=...)."
        )
    config = Script.of(**settings).changed(script=script, args=args)
    command = _command_for(config)
    runtime = runtime_for(cluster)
    deployment = Deployment.within(config).model_copy(update={"device": "cpu"})  # of the agents
    runtime.check(deployment)
    job = Job(deployment, pack_program(partial(run_script, command), serve), report_interval=_REPORT_INTERVAL)

    title = Path(command.file).stem or command.module or getattr(script, "__name__", "function")
    name, folder = name_and_folder(config.name, title)
    record = new_record(name, config, runtime)
    attempts = ScriptAttempts(job, config, record)
    run = Run(record, config, folder, Driver(attempts, record, runtime, Journal(record, folder)))
    run._results = attempts.results
    return run


def _command_for(config: Script) -> Command:
    check_algorithm(config.algorithm)
    command = partial(
        Command,
        folder=os.getcwd(),
        env=callers_variables() | config.env,
        over_comm=config.backend == "labkit",
        algorithm=pack(config.algorithm),
    )
    script = config.script
    if callable(script):
        return command(function=pack((script, config.args)))
    if not isinstance(script, str | os.PathLike):
        raise ConfigError(f"torchrun takes the path of a script, or a function; got {script!r:.80}.")
    args = tuple(map(_as_argument, config.args))
    if config.module:
        return command(module=os.fspath(script), args=args)
    return command(file=_existing_file(os.fspath(script)), args=args)


def _as_argument(value: Any) -> str:
    if not isinstance(value, str | os.PathLike | Real):
        raise ConfigError(
            f"A script's arguments are text, paths or numbers, given one by one; got {value!r:.80}."
        )
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _existing_file(script: str) -> str:
    file = os.path.abspath(os.path.expanduser(script))
    if script.startswith("-"):
        raise ConfigError(
            f"The script comes first, not {script}. torchrun's own flags are settings: workers=4."
        )
    if not os.path.isfile(file):
        hint = (
            ' Give its arguments one by one: torchrun("train.py", "--epochs", "3").' if " -" in script else ""
        )
        raise ConfigError(f"There is no script {file}.{hint}")
    if file.endswith((".ipynb", ".sh")):
        raise ConfigError(f"{script} is not a Python script. Give torchrun a .py file, or a function.")
    return file
