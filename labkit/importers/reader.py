"""Tells files apart by their content, and makes one record of a folder of them."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from labkit.errors import DataError, counted
from labkit.importers import mxnet, pytorch
from labkit.importers.chrome import is_trace, read_trace
from labkit.importers.files import NothingToRead, read_text
from labkit.importers.imported import ImportedRun, RankSteps, listed, to_record
from labkit.importers.logs import Log, join_logs, read_log
from labkit.importers.ranks import join_ranks
from labkit.record.folders import indexes_under
from labkit.record.record import Record

_TRAINER_STATE = "trainer_state.json"


class _Profiled(NamedTuple):
    source: str  # the profiler that wrote the trace
    worker: RankSteps


def read_outside(path: Path) -> Record:
    """Read a PyTorch trace, an MXNet profile or a training log, or a folder with those of one job.

    The record's `info.limits` say what the files cannot tell. Anything else raises `DataError`.
    """
    traces: dict[str, list[RankSteps]] = defaultdict(list)  # by the profiler that wrote them
    logs: list[Log] = []
    skipped: dict[str, list[str]] = defaultdict(list)  # by the reason
    for file in _files(path):
        try:
            found = _read_file(file)
        except NothingToRead as nothing:
            if file == path:
                raise DataError(str(nothing)) from None
            skipped[nothing.reason].append(file.name)
            continue
        if isinstance(found, Log):
            logs.append(found)
        else:
            traces[found.source].append(found.worker)
    notes = [
        f"Skipped {listed(names)}: {'it' if len(names) == 1 else 'each'} {reason}."
        for reason, names in skipped.items()
    ]
    if len(traces) > 1:
        kinds = listed(f"{workers[0].path.name} ({source})" for source, workers in traces.items())
        raise DataError(f"{path} mixes {kinds}. Give each job its own folder.")
    if not traces and not logs:
        problem = f"{path} is not a saved run, and has no PyTorch traces, MXNet profiles or training logs."
        if inside := min(indexes_under(path), default=None):
            notes = [f"It holds saved runs; name one, such as {inside.parent}."]
        raise DataError(" ".join([problem, *notes]))
    run = _with_logs(join_ranks(*traces.popitem()), logs) if traces else join_logs(logs)
    run.limits += notes
    return to_record(run, _name(path))


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")]
        if not (path / _TRAINER_STATE).exists():  # then that of the latest checkpoint has most
            files += sorted(path.glob(f"checkpoint-*/{_TRAINER_STATE}"), key=_natural_order)[-1:]
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> str:
    """A key by which trace2 comes before trace10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(24), str(path))


def _read_file(path: Path) -> Log | _Profiled:
    """A trace is reduced to its steps before the next is opened, so only the largest must fit memory."""
    file = read_text(path)
    if not is_trace(file):
        return read_log(file)
    trace = read_trace(file, pytorch.WITH_ARGS)
    del file
    if pytorch.wrote(trace):
        source, worker = pytorch.SOURCE, pytorch.read_worker(trace)
    elif mxnet.wrote(trace):
        source, worker = mxnet.SOURCE, mxnet.read_worker(trace)
    elif trace.cut_off:
        raise NothingToRead(path, "is cut off before its first whole step")
    else:
        raise NothingToRead(path, "is a Chrome trace, but has none of PyTorch's or MXNet's operators")
    if trace.cut_off:
        read = counted(len(worker.steps), "step")
        worker.limits.insert(0, f"{path.name} is cut off after {read}, and may lack transfers of those too.")
    return _Profiled(source, worker)


def _with_logs(run: ImportedRun, logs: list[Log]) -> ImportedRun:
    """Traces give the steps. A log beside them adds the epochs, and perhaps the batch size."""
    if logs:
        names = listed(log.path.name for log in logs)
        try:
            logged = join_logs(logs)
        except DataError:
            run.limits.append(f"Skipped {names}: they seem to be logs of different jobs.")
        else:
            run.epochs = logged.epochs
            run.limits += [limit for log in logs for limit in log.limits]
            if logged.epochs:
                run.limits.append(f"Epochs come from {names}, and their times count from the log's start.")
            # A whole job's log counts all micro-batches of a step, and a trace's step may be one of them.
            if logged.batch_size and not run.batch_size and not logged.data.get("whole_job"):
                run.batch_size = logged.batch_size
                run.limits.append(f"The batch size, {run.batch_size}, is worked out from {names}.")
            for worker in run.workers.values():
                worker.world_size = worker.world_size or _workers_in(logged)
    if not any(worker.world_size for worker in run.workers.values()):
        run.limits.append("The files do not give the number of workers, so higher ranks may be missing.")
    if not run.batch_size:
        run.limits.append("The batch size is unknown and taken as 1, so samples/s means steps/s.")
    return run


def _workers_in(logged: ImportedRun) -> int:
    """0 if the logs do not say."""
    return logged.workers[0].world_size if logged.data.get("whole_job") else max(logged.workers) + 1


def _name(path: Path) -> str:
    name = path.resolve().name
    return (name if path.is_dir() else re.sub(r"(\.(pt|trace|json|log|txt|out|gz))+$", "", name)) or "job"
