"""Fetching from the survivors of a failure what they had in memory, and no more than is needed."""

from concurrent import futures

from labkit.runtime.dask import handlers
from labkit.runtime.dask.protocol import Report
from labkit.runtime.dask.rpc import Rpc, succeeded
from labkit.runtime.events import Rescued
from labkit.runtime.job import Job

_ANSWER_TIME = 10  # seconds, and more for a large model
_SLOWEST_SPEED = 10e6  # bytes a second


def rescue(rpc: Rpc, run_id: str, job: Job, last_reports: dict[str, Report]) -> Rescued:
    assert job.worth_rescuing
    labels = [label for report in last_reports.values() for label in report.held]
    wanted = set(job.worth_rescuing(labels, job.deployment.workers))
    calls = [
        rpc.on_worker(name, handlers.labkit_rescue, run_id, list(wanted.intersection(report.held)))
        for name, report in last_reports.items()
    ]
    futures.wait(calls, _ANSWER_TIME + max(job.memory) / _SLOWEST_SPEED)
    pieces = [piece for call in calls if succeeded(call) for piece in call.result().pieces]
    for call in calls:
        call.cancel()
    return Rescued(labels, pieces)
