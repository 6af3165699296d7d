"""Asking a cluster's Dask workers what they have, and whether they are free."""

from collections import Counter
from dataclasses import dataclass

from labkit import __version__
from labkit.errors import RunError
from labkit.runtime.dask import handlers
from labkit.runtime.dask.protocol import DaskWorkerInfo
from labkit.runtime.dask.rpc import Rpc, schedulers_answer, succeeded, wait_for
from labkit.runtime.execution import TICK, Ticks
from labkit.runtime.job import Job

_ANSWER_TIME = 5  # seconds
_IMPORT_TIME = 120  # seconds, at the least, for a Dask worker to import CuPy


@dataclass
class Survey:
    answers: dict[str, DaskWorkerInfo]  # by name
    silent: int  # how many did not answer in time
    frozen: int = 0  # how many of those had fallen silent in this run

    @property
    def free(self) -> dict[str, DaskWorkerInfo]:
        return {name: info for name, info in self.answers.items() if info.status == "free"}

    def summary(self, on_gpus: bool) -> str:
        """Such as "2 busy, 1 free"."""
        counts = Counter(_availability(info, on_gpus) for info in self.answers.values())
        counts["silent"] = self.silent
        return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()) if count) or "none"


def _availability(info: DaskWorkerInfo, on_gpus: bool) -> str:
    if info.status != "free" or not on_gpus:
        return info.status
    if info.broken or not info.gpus.names:
        return "without a GPU"
    if len(info.claims) == len(info.gpus.names):
        return "whose GPUs other runs are using"
    return "free"


def take_survey(rpc: Rpc, job: Job, suspects: set[str]) -> Ticks[Survey]:
    """`suspects` have fallen silent before. They are asked too, but hardly waited for."""
    names = yield from schedulers_answer(rpc.list_workers(), job.deployment.timeout)
    if job.only_on:
        names &= set(job.only_on)
    calls = {name: rpc.on_worker(name, handlers.labkit_describe) for name in names}
    yield from wait_for([calls[name] for name in names - suspects], _ANSWER_TIME)
    yield from wait_for([calls[name] for name in names & suspects], TICK)
    survey = Survey(answers={}, silent=0)
    for name, call in calls.items():
        if call.cancelled():
            survey.silent += 1
            survey.frozen += name in suspects
        elif succeeded(call) and call.result().version == __version__:
            survey.answers[name] = call.result()
        elif not isinstance(call.exception(), OSError):  # one that died is passed over
            found = f"labkit {call.result().version}" if succeeded(call) else repr(call.exception())
            raise RunError(
                f"The Dask worker at {name} needs labkit {__version__}, and answered with {found}."
            )
    return survey


def look_for_gpus(rpc: Rpc, names: list[str], timeout: float) -> Ticks[None]:
    """Have these Dask workers import CuPy, so that the next survey lists their GPUs."""
    timeout = max(timeout, _IMPORT_TIME)
    calls = {name: rpc.on_worker(name, handlers.labkit_find_gpus) for name in names}
    yield from wait_for(calls.values(), timeout)
    for name, call in calls.items():
        if call.cancelled():
            raise RunError(
                f"The Dask worker at {name} is still importing CuPy after {timeout:g} s. "
                'Raise timeout, or use device="cpu".'
            )
        if not succeeded(call) and not isinstance(call.exception(), OSError):  # one that died is passed over
            raise RunError(f"The Dask worker at {name} failed to look for GPUs ({call.exception()!r}).")
