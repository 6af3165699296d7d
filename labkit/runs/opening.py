"""Opening a saved run, or another program's files as one."""

import os
import socket
import warnings
from pathlib import Path
from typing import Any

import psutil

from labkit.config.deployment import Deployment
from labkit.config.script import Script
from labkit.config.settings import Config
from labkit.errors import ConfigError, DataError, RunError
from labkit.record.folders import is_run_folder
from labkit.record.loading import load_run
from labkit.record.record import Record
from labkit.runs.handle import RunHandle

_SAME_START = 5  # seconds; a process that began further from the saved time has only reused the id


def open_run(path: str | os.PathLike[str]) -> RunHandle:
    folder = Path(path).expanduser().absolute()
    if folder.name == "run.json":
        folder = folder.parent
    if folder.exists() and not is_run_folder(folder):
        from labkit.importers import read_outside

        record = read_outside(folder)
        return RunHandle(record, Config.from_json(record.info.settings), None)
    record = load_run(folder)
    info = record.info
    try:
        kind = Script if info.is_script else Config if "kvstore" in info.settings else Deployment  # `spmd`'s
        config = kind.from_json(info.settings)
        abandoned = info.live and _has_died(info.owner)
    except (KeyError, TypeError, AttributeError) as error:
        raise DataError(f"{folder / 'run.json'} cannot be read: it is damaged ({error!r}).") from None
    if abandoned:
        info.status = "failed"
        info.error = RunError("The process that launched this run ended before the run did.").to_json()
    if abandoned or (info.status in ("failed", "stopped") and not record.weights):
        _take_weights_from_checkpoint(record)
    return RunHandle(record, config, folder)


def _take_weights_from_checkpoint(record: Record) -> None:
    """If they are the newest. A run that ends in good order has done this itself."""
    try:
        checkpoint = record.checkpoint()
    except DataError as error:  # the rest of the run is still worth opening
        warnings.warn(str(error), stacklevel=1)
    else:
        record.take_weights_from(checkpoint)


def check_settings_are_known(run: RunHandle, purpose: str) -> None:
    """A newer release's run can be read, but to run it again without some settings would mislead."""
    info = run._record.info
    if unknown := [name for name in info.settings if name not in Config.model_fields]:
        raise ConfigError(
            f"{purpose}: {run.name} has settings that this labkit does not know ({', '.join(unknown)}). "
            f"It was made by labkit {info.labkit}; use that or a later one."
        )


def _has_died(owner: dict[str, Any]) -> bool:
    if owner["host"] != socket.gethostname():
        return False  # there is no telling
    try:
        process = psutil.Process(owner["pid"])
        is_another = abs(process.create_time() - owner["started"]) > _SAME_START
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
