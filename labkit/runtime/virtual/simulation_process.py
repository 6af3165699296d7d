"""The process in which a simulation runs, so that it never competes with the notebook for the interpreter.

It reads a job and then live changes from its input, and writes reports to its output, all pickled: the
other end is its own parent. It ends when its input closes.
"""

import gc
import os
import pickle
import threading
import time
from collections import deque
from typing import BinaryIO

import cloudpickle

from labkit.runtime.execution import Change
from labkit.runtime.failure import Failure
from labkit.runtime.helper_process import take_pipes
from labkit.runtime.virtual.protocol import Deadlocked, Ending, Report, Returned
from labkit.runtime.virtual.simulation import Simulation

_REPORT_INTERVAL = 0.1  # real seconds
_ACTIONS_BETWEEN_PAUSES = 2048
_PAUSE = 1e-4  # real seconds
_GC_THRESHOLD = 100_000  # a simulation makes objects at a great rate, and very few cycles


class _Player:
    """Plays a simulation to its end, at no more than `pace` steps in a real second."""

    def __init__(
        self, simulation: Simulation, pace: float | None, from_caller: BinaryIO, to_caller: BinaryIO
    ):
        self._simulation = simulation
        self._pace = pace
        self._from_caller = from_caller
        self._to_caller = to_caller
        self._changes: deque[Change] = deque()
        self._actions = 0
        self._steps_reported = 0  # over all workers
        self._report_lock = threading.Lock()

    def play(self) -> None:
        threading.Thread(target=self._read_changes, daemon=True).start()
        threading.Thread(target=self._report_regularly, daemon=True).start()
        simulation = self._simulation
        began = time.monotonic()
        while simulation.advance():
            self._actions += 1
            if self._actions % _ACTIONS_BETWEEN_PAUSES == 0:
                time.sleep(_PAUSE)  # or the other threads can wait for the interpreter for ever
            while self._changes:
                change = self._changes.popleft()
                simulation.pass_on(change)
                if change.get("stop"):
                    self._pace = None
            if self._pace:
                self._wait_until(began + self._steps_played() / self._pace)
        self._report(self._ending())

    def _steps_played(self) -> float:
        unreported = len(self._simulation.recorder.rows["steps"])
        return (self._steps_reported + unreported) / self._simulation.deployment.workers

    def _wait_until(self, moment: float) -> None:
        early = moment - time.monotonic()
        if early > 0:
            time.sleep(early)

    def _ending(self) -> Ending:
        simulation = self._simulation
        if simulation.failure:
            return simulation.failure
        if stalls := simulation.stalls():
            return Deadlocked(stalls, finished=set(simulation.results))
        results = []
        for address in range(simulation.deployment.workers):
            try:
                results.append(cloudpickle.dumps(simulation.results[address]))
            except Exception as error:
                return Failure.of(address, error)
        return Returned(results)

    def _read_changes(self) -> None:
        try:
            while True:
                self._changes.append(pickle.load(self._from_caller))
        finally:
            os._exit(0)

    def _report_regularly(self) -> None:
        """From a thread, so that the caller also hears of a rank that never gives way."""
        while True:
            time.sleep(_REPORT_INTERVAL)
            self._report(ending=None)

    def _report(self, ending: Ending | None) -> None:
        with self._report_lock:
            simulator = self._simulation.simulator
            now = simulator.now  # before the rows, so that the batch has all of them up to this time
            batch = self._simulation.recorder.drain()
            if "steps" in batch.tables:
                self._steps_reported += len(batch.tables["steps"]["step"])
            pickle.dump(Report(batch, now, self._actions, simulator.running, ending), self._to_caller)
            self._to_caller.flush()


def main() -> None:
    from_caller, to_caller = take_pipes()
    gc.set_threshold(_GC_THRESHOLD)
    job, cluster = pickle.load(from_caller)
    _Player(Simulation(job, cluster), job.pace, from_caller, to_caller).play()
    os._exit(0)  # blocked greenlets need no unwinding


if __name__ == "__main__":
    main()
