"""Running any function on every worker."""

from collections.abc import Callable
from functools import partial
from typing import Any

from labkit.comm.comm import Comm
from labkit.compression.compressors import make_compressor
from labkit.config.deployment import Deployment
from labkit.errors import ConfigError
from labkit.kvstore.policy import ServerPolicy
from labkit.kvstore.policy_choice import users_policy
from labkit.kvstore.server import leave, serve
from labkit.runs.attempts import Attempts
from labkit.runs.driver import Driver, new_record
from labkit.runs.run import Run
from labkit.runs.runtimes import runtime_for
from labkit.runtime.job import Job, pack_program


class Results(list[Any]):
    """What each worker returned, by rank. `run` has the timeline."""

    run: Run


def spmd(
    function: Callable[[Comm], Any],
    *,
    cluster: Any = None,
    compression: Any = None,
    kvstore: Any = None,
    **settings: Any,
) -> Results:
    """Call `function(comm)` on every worker, wait for them all, and return their results by rank.

    The list that it returns also has the attribute `run`, a `Run` with the timeline. It takes the settings in
    docs/settings.md#where, so `servers=1` starts a parameter server beside the workers.

    Servers need the code of any class that you wrote. So if the function uses a `Compressor` or a
    `ServerPolicy` of your own, also give it here, as `compression` or as `kvstore`.
    """
    if not callable(function):
        raise ConfigError(f"spmd takes a function of one argument, comm; got {function!r:.80}.")
    if settings.get("transport") != "nccl":  # a function written for NumPy must not be handed CuPy's arrays
        settings.setdefault("device", "cpu")
    policy = users_policy(kvstore)
    if kvstore is not None and policy is None:
        raise ConfigError("spmd's kvstore is for a ServerPolicy; open any other with labkit.kvstore.create.")
    return run_function(function, Deployment(**settings), cluster, compression, policy=policy)


def run_function(
    function: Callable[[Comm], Any],
    deployment: Deployment,
    cluster: Any,
    compression: Any = None,
    only_on: tuple[str, ...] = (),
    policy: ServerPolicy | None = None,
) -> Results:
    runtime = runtime_for(cluster)
    runtime.check(deployment)
    program = pack_program(
        partial(_worker, function), partial(serve, compressor=make_compressor(compression), policy=policy)
    )
    record = new_record(deployment.name or getattr(function, "__name__", "spmd"), deployment, runtime)
    results = Results()
    driver = Driver(Attempts(Job(deployment, program, only_on=only_on), results), record, runtime)
    results.run = Run(record, deployment, None, driver)
    try:
        while not driver.ended.wait(0.2):  # on Windows, Ctrl-C cannot interrupt an endless wait
            pass
    except (KeyboardInterrupt, SystemExit):  # a function has no step at which to stop
        driver.abort()
        driver.ended.wait()
        raise
    results.run.wait()
    return results


def _worker(function: Callable[[Comm], Any], comm: Comm, data: None) -> Any:
    result = function(comm)
    leave(comm)
    return result
