"""Waiting for enough free Dask workers, and reserving them all or none.

Dask has no gang scheduling: left to itself, it would start half a run and let that wait for the rest.
"""

import random
import time
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import dataclass

from labkit.errors import RunError
from labkit.runtime.dask import handlers
from labkit.runtime.dask.history import History
from labkit.runtime.dask.placement import dask_workers_needed, place, wants_gpus
from labkit.runtime.dask.rendezvous import Rendezvous
from labkit.runtime.dask.rpc import Call, Rpc, schedulers_answer, succeeded, wait_for
from labkit.runtime.dask.run_queue import Ticket
from labkit.runtime.dask.survey import Survey, look_for_gpus, take_survey
from labkit.runtime.events import Event, Waiting
from labkit.runtime.execution import TICK, Ticks
from labkit.runtime.job import Job
from labkit.transport.options import Contact

_ANSWER_TIME = 10  # seconds for a Dask worker to answer a request
_RELEASE_TIME = 2  # seconds for a Dask worker to clear up after a run
_TIME_FOR_REPLACEMENT = 3  # seconds; Dask's nanny starts a new process for a dead one within about that
_GROWING_TIME = 60  # seconds, at the least, for new Dask workers to start


@dataclass
class Reservation:
    """Dask workers that are held for one run, with its ranks already listening."""

    rendezvous: Rendezvous
    contacts: list[Contact]  # by address
    lacking_data: list[str]  # the Dask workers that have yet to be sent it


class Reserver:
    """`grow(size)` enlarges the cluster, if it is one that we can enlarge. Then there is no need to queue."""

    def __init__(
        self,
        rpc: Rpc,
        job: Job,
        grow: Callable[[int], None] | None,
        history: History,
        emit: Callable[[Event], None],
    ):
        self._rpc = rpc
        self._job = job
        self._history = history
        self._deployment = job.deployment
        if history.has_started:
            self._deployment = job.deployment.model_copy(
                update={"device": "gpu" if history.on_gpus else "cpu"}
            )
        self._began = time.monotonic()
        self._grow = grow
        self._emit = emit
        self._needed = dask_workers_needed(job.deployment, can_grow=grow is not None)
        self._deadline = time.monotonic() + max(job.deployment.queue_timeout, _GROWING_TIME if grow else 0)

    def reserve(self) -> Ticks[Reservation]:
        if self._grow:
            return (yield from self._wait_for_dask_workers(ticket=None))
        ticket = ticket_for(self._rpc, self._job, self._history)
        try:
            return (yield from self._wait_for_dask_workers(ticket))
        finally:
            ticket.give_up()

    def _wait_for_dask_workers(self, ticket: Ticket | None) -> Ticks[Reservation]:
        while True:
            if ticket:
                ahead = yield from schedulers_answer(ticket.renew(), self._deployment.timeout)
                if ahead:
                    yield from self._pause(f"its turn: it is number {ahead + 1} in the queue")
                    continue

            survey = yield from take_survey(self._rpc, self._job, self._history.lost)
            unexamined = [name for name, info in survey.answers.items() if not info.gpus_known]
            if unexamined and self._deployment.device != "cpu":
                yield from self._look_for_gpus(unexamined)
                continue

            on_gpus = wants_gpus(self._deployment, survey)
            if on_gpus is not None:
                reservation = yield from self._try_to_reserve(survey, on_gpus)
                if reservation:
                    return reservation

            if self._grow:
                in_use = len(survey.answers) - len(survey.free) + survey.frozen
                self._grow(in_use + self._needed)
            kind = "Dask workers with GPUs" if on_gpus else "Dask workers"
            offer = survey.summary(bool(on_gpus))
            yield from self._pause(
                f"{self._needed} {kind}: it is first in the queue, and the cluster has {offer}"
            )

    def _sizes(self) -> range:
        """The numbers of workers that would do now, the best first."""
        wanted = self._deployment.workers
        expects_more = time.monotonic() - self._began < (
            _GROWING_TIME / 2 if self._grow else _TIME_FOR_REPLACEMENT
        )
        return range(wanted, (wanted if expects_more else self._job.fewest) - 1, -self._job.workers_step)

    def _pause(self, need: str) -> Ticks[None]:
        """Say what the run is waiting for, and wait before the next try."""
        self._emit(
            Waiting(f"starting {self._needed} local Dask workers" if self._grow else f"waiting for {need}")
        )
        if time.monotonic() > self._deadline:
            timeout = self._deployment.queue_timeout
            raise RunError(f"After queue_timeout={timeout:g} s the run still needs {need}.")
        most_ticks = 1 if self._grow else 3
        time.sleep(TICK * random.uniform(0.5, most_ticks))  # so that rivals do not collide again
        yield

    def _look_for_gpus(self, names: list[str]) -> Ticks[None]:
        """The time that this takes does not count against `queue_timeout`."""
        self._emit(Waiting("looking for GPUs"))
        began = time.monotonic()
        yield from look_for_gpus(self._rpc, names, self._deployment.timeout)
        self._deadline += time.monotonic() - began

    def _try_to_reserve(self, survey: Survey, on_gpus: bool) -> Ticks[Reservation | None]:
        """None if too few are free, or if a rival has taken one since the survey."""
        is_local = self._grow is not None
        for workers in self._sizes():
            job = self._job.on_workers(workers)
            if placement := place(job.deployment, survey.free, on_gpus, can_grow=is_local):
                break
        else:
            return None
        rendezvous = Rendezvous(job, placement, survey.answers, is_local)
        rendezvous.check()
        calls = {
            name: self._rpc.on_worker(
                name, handlers.labkit_reserve, rendezvous.request(name, self._history.time())
            )
            for name in rendezvous.addresses_on
        }
        got_all = False
        try:
            yield from wait_for(calls.values(), _ANSWER_TIME)
            got_all = all(succeeded(call) and call.result() for call in calls.values())
        finally:
            if not got_all:
                release(self._rpc, rendezvous.run_id, calls, rescue=False)
        if not got_all:
            return None

        self._history.on_gpus = on_gpus
        replies = {name: call.result() for name, call in calls.items()}
        ports = {address: port for reply in replies.values() for address, port in reply.ports.items()}
        needing_data = rendezvous.workers_names if self._job.data_token else []
        lacking_data = [name for name in needing_data if not replies[name].has_data]
        return Reservation(rendezvous, rendezvous.contacts(ports), lacking_data)


def ticket_for(rpc: Rpc, job: Job, history: History) -> Ticket:
    needed = dask_workers_needed(job.on_workers(job.fewest).deployment, can_grow=False)
    return Ticket(rpc, history.ticket, needed, goes_first=history.has_started)


def release(rpc: Rpc, run_id: str, names: Iterable[str], rescue: bool) -> list[Call]:
    """End the run on these Dask workers, and return the calls, whose results are their last reports.

    With `rescue`, they keep what their ranks had in memory, until it is asked for.
    One that does not answer will end the run when its lease runs out.
    """
    calls = [rpc.on_worker(name, handlers.labkit_release, run_id, _RELEASE_TIME, rescue) for name in names]
    futures.wait(calls, _RELEASE_TIME + 0.5)
    return calls
