"""Starting a training run."""

import dataclasses
from datetime import datetime
from functools import partial
from typing import Any

from labkit.compression.compressors import make_compressor
from labkit.kvstore.registry import name_of
from labkit.kvstore.server import serve
from labkit.record.record import Record
from labkit.record.storage import Journal, new_run_folder
from labkit.runs.driver import Driver, deployment_of, new_record
from labkit.runs.plan import make_plan
from labkit.runs.progress import show_bar
from labkit.runs.run import Run
from labkit.runs.runtimes import runtime_for
from labkit.runtime.job import Job, pack, pack_program
from labkit.training import loop


def launch(*, cluster: Any = None, **settings: Any) -> Run:
    """Start a training run, and return it at once. docs/settings.md lists the settings."""
    return start(settings, cluster)


def train(*, cluster: Any = None, **settings: Any) -> Run:
    """`launch`, show a progress bar, and wait for the end."""
    run = launch(cluster=cluster, **settings)
    show_bar(run)
    return run.wait()


def start(
    settings: dict[str, Any],
    cluster: Any,
    pace: float | None = None,
    after: Run | None = None,
    saved: bool = True,
) -> Run:
    """`after` is a run to stop first, and whose Dask workers to take over, once the settings prove good."""
    plan = make_plan(settings, runtime_for(cluster))
    config, data = plan.config, plan.data
    for_ranks = config.model_copy(
        update={"model": plan.blueprint, "dataset": None, "validation": None, "loss": None}
    )
    program = pack_program(
        partial(loop.train, for_ranks, plan.checkpoint),
        partial(serve, compressor=make_compressor(config.compression)),
    )
    job = Job(deployment_of(config), program, pack(data), data.token() if data else "", pace, plan.memory)

    name = config.name or f"{datetime.now():%Y%m%d-%H%M%S}-{name_of(config.kvstore)}"
    folder = new_run_folder(name) if saved else None
    record = new_record(folder.name if folder and not config.name else name, config, runtime_for(cluster))
    record.info.waits_for_others = {
        "dist_async": "never",
        "dist_ssp": "at times",
        "local_sgd": "at times",
    }.get(name_of(config.kvstore), "each step")
    record.info.layers = [dataclasses.asdict(layer) for layer in plan.layers]
    if plan.checkpoint:
        seen = min(info["seen"] for info in plan.checkpoint.info)
        record.info.resumed = {"step": plan.checkpoint.step, "seen": seen}
    record.info.data = data.summary() if data else {}
    previous = after._driver if after else None
    journal = Journal(record, folder) if folder else None
    driver = Driver(job, record, runtime_for(cluster), partial(_conclude, record), journal, previous)
    return Run(record, config, folder, driver)


def _conclude(record: Record, results: list[loop.Result]) -> str:
    record.weights = results[0].weights
    return "stopped" if any(result.stopped for result in results) else "finished"
