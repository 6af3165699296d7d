"""What failures and checkpoints cost, and whether runs survive them.

python3 env/run.py python benchmarks/failures.py [kills] [goodput] [checkpoint] [month] [sweep]
"""

import itertools
import os
import sys
import tempfile
import time
import timeit
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from distributed import Client, LocalCluster

import labkit

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import fault_schedules

JOB = {"model": "mlp-wide", "workers": 2, "restarts": 100, "epochs": 10**6}
VICTIMS = {"allreduce": ["worker"], "dist_sync": ["worker", "server"], "dist_async": ["worker", "server"]}


def cluster_with_a_spare():
    """Two workers, a server and a spare. Dask's nannies replace the dead ones, which become the spares."""
    return Client(
        LocalCluster(n_workers=4, threads_per_worker=1, dashboard_address="127.0.0.1:0", silence_logs=50)
    )


def kill(run, client, role):
    name = run._record.info.processes[role][-1]
    psutil.Process(client.run(os.getpid, workers=[name])[name]).kill()


def steps_since_last_failure(run):
    regroups = run._record.info.regroups
    return run._record.count("steps") - (regroups[-1].rows["steps"] if regroups else 0)


def kills():
    """Timed in the caller, so it includes the wait for the step's report."""
    with cluster_with_a_spare() as client:
        for kvstore, roles in VICTIMS.items():
            for role in roles:
                run = labkit.launch(kvstore=kvstore, cluster=client, **JOB)
                seconds = []
                for number in range(1, 6):
                    time.sleep(5)
                    began = time.perf_counter()
                    kill(run, client, role)
                    while len(run._record.info.regroups) < number or not steps_since_last_failure(run):
                        assert run.status == "running", run.error
                        time.sleep(0.01)
                    seconds.append(time.perf_counter() - began)
                run.stop()
                failures = run.wait().failures
                repeated = (failures.step - failures.went_on_at).max()
                print(
                    f"{kvstore}, {role}: {median(seconds):.1f} s to the next step, "
                    f"at most {max(seconds):.1f}; at most {repeated} steps back; from {set(failures.source)}"
                )


def goodput():
    with cluster_with_a_spare() as client:
        for kvstore in "allreduce", "dist_sync":
            run = labkit.launch(kvstore=kvstore, cluster=client, **JOB)
            for role in itertools.islice(itertools.cycle(VICTIMS[kvstore]), 4):
                time.sleep(30)
                kill(run, client, role)
            time.sleep(5)
            run.stop()
            print(f"{kvstore}, a kill every 30 s: goodput {run.wait().goodput:.1%}")


def copy_times(megabytes):
    """Seconds for one copy into new memory, and for one into memory that has been used before."""
    state = np.ones(int(megabytes * 1e6), "uint8")
    room = state.copy()
    copies = state.copy, lambda: np.copyto(room, state)
    return [median(timeit.repeat(copy, number=1, repeat=5)) for copy in copies]


def checkpoint():
    job = {"model": labkit.nn.mlp(hidden=(7000, 7000)), "validation": 0, "batch_size": 8, "steps": 81}
    for kvstore in "allreduce", "zero", "dist_sync":
        run = labkit.train(kvstore=kvstore, checkpoint_every=20, **job)
        megabytes = sum(weights.nbytes for weights in run.weights.values()) / 1e6
        into_new, into_used = copy_times(2 * megabytes)  # the weights and the momentum

        rows = run._record.frame("checkpoints").query("role == 'worker' and step < 81")
        stalls = (rows.waiting + rows.copying).groupby(rows.step).max()
        lengths = run.steps.query("rank == 0").start.diff().dropna()
        slowdown = (lengths.sum() - len(lengths) * lengths.quantile(0.25)) / len(stalls)
        print(
            f"{kvstore}, {megabytes:.0f} MB: stalls of {(1e3 * stalls).round().tolist()} ms; "
            f"one copy takes {1e3 * into_new:.0f} ms, or {1e3 * into_used:.0f} ms into used memory; "
            f"all steps together lose at most {slowdown:.2f} s a checkpoint"
        )


def month():
    model = labkit.Profile(megabytes=28_000, samples_per_second=32 / 120)  # a step takes two minutes
    cluster = labkit.VirtualCluster(network="infiniband", memory="80 GB", mtbf="3 h", restart_time="10 min")
    began = time.perf_counter()
    run = labkit.train(
        model=model,
        kvstore="zero",
        workers=8,
        max_seconds=30 * 86400,
        restarts=1000,
        checkpoint_every=5,
        cluster=cluster,
    )
    print(f"a month in {time.perf_counter() - began:.0f} real seconds: {run}\n{run.diagnose()}")


def _check(seed):
    try:
        return fault_schedules.check(seed)
    except Exception as error:
        print(f"schedule {seed}: {error!r:.300}", flush=True)
        return "WRONG", 0


def sweep():
    with ProcessPoolExecutor(2) as pool:
        results = list(pool.map(_check, range(int(os.environ.get("SCHEDULES", "2000"))), chunksize=10))
    endings = Counter(ending for ending, _ in results)
    print(f"{dict(endings)}; {sum(survived for _, survived in results)} failures survived")
    if endings["WRONG"]:
        sys.exit(1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LABKIT_RUNS"] = folder
        for part in sys.argv[1:] or ["kills", "goodput", "checkpoint", "month", "sweep"]:
            globals()[part]()
