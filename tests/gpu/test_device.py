"""The device path: always against the stand-in, and with `-m gpu` on real cards."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_clean, distance
from hosts import Cluster

import labkit
from labkit.device import gpus, has_nccl, namespace, to_host
from labkit.kvstore.compressors import COMPRESSORS
from labkit.kvstore.registry import STORES

HERE = Path(__file__).parent
REAL = pytest.param(
    "real", marks=[pytest.mark.gpu, pytest.mark.skipif(not gpus(), reason="needs a GPU and CuPy")]
)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Three plain Dask workers on a host with two GPUs."""
    scratch = str(tmp_path_factory.mktemp("nccl"))
    with Cluster() as cluster:
        for _ in range(3):
            cluster.add_worker(
                PYTHONPATH=str(HERE / "standin"), CUDA_VISIBLE_DEVICES="0,1", STAND_IN_SCRATCH=scratch
            )
        cluster.client.wait_for_workers(3, timeout=60)
        yield cluster.client


@pytest.fixture(params=["stand-in", REAL])
def on_gpus(request):
    return {
        "device": "gpu",
        "cluster": request.getfixturevalue("stand_ins") if request.param == "stand-in" else None,
    }


@pytest.mark.parametrize("kvstore", [name for name in STORES if name not in ("dist_async", "dist_ssp")])
@pytest.mark.parametrize("workers", [2, 3])
def test_each_store_gives_the_cpus_weights(on_gpus, kvstore, workers):
    settings = {"kvstore": kvstore, "workers": workers, "steps": 5, "bucket_mb": 0, "global_batch_size": 50}
    run, cpu = labkit.train(**on_gpus, **settings), labkit.train(device="cpu", **settings)
    assert distance(run, cpu) < 1e-4
    assert run.accuracy == pytest.approx(cpu.accuracy, abs=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        *(
            {"kvstore": kvstore, "compression": name}
            for name in COMPRESSORS
            for kvstore in ("dist_sync", "allreduce")
        ),
        {"kvstore": "dist_async", "optimizer": "dcasgd", "clip_norm": 1, "accumulate": 2},
        {"kvstore": "dist_ssp", "dtype": "float16", "priority": True},
        {"kvstore": "zero", "dtype": "float16", "optimizer": "adamw", "lr": 0.003, "wd": 0.1, "clip_norm": 1},
        {"kvstore": "allreduce", "optimizer": "nag", "stragglers": labkit.Straggler(factor=2)},
    ],
    ids=lambda settings: "-".join(x for x in settings.values() if isinstance(x, str)),
)
def test_each_method_trains_and_resumes(on_gpus, settings):
    first = labkit.train(steps=15, **on_gpus, **settings)
    rest = labkit.train(resume=first, steps=45, **on_gpus)
    assert rest.accuracy > max(first.accuracy, 0.75)


def test_copies_are_on_the_timeline_and_spans_follow_one_another(on_gpus):
    spans = labkit.train(steps=3, **on_gpus).spans.query("role == 'worker' and rank == 0 and step == 1")
    copies = spans.query("phase == 'copy' and lane != 'main'")
    assert copies[["lane", "bytes"]].values.tolist() == [["send", 4 * 19_210], ["receive", 4 * 19_210]]
    main = spans.query("lane == 'main'")
    assert {"data", "forward", "backward"} <= set(main.phase)
    assert (main.start.to_numpy()[1:] >= main.end.to_numpy()[:-1] - 1e-5).all()


def test_messages_of_both_kinds_keep_their_order(on_gpus):
    def main(comm):
        x, got = comm.empty(100_000), []
        for number in range(6):
            x[...] = number
            comm.send(x if number % 3 else to_host(x), 1 - comm.rank)
        for number in range(6):
            comm.recv(out := x if number % 2 else np.empty(100_000, "float32"), 1 - comm.rank)
            got.append(float(out[-1]))
        comm.allreduce(x)
        return namespace(x).__name__, got, float(comm.allgather(x).sum())

    assert labkit.spmd(main, **on_gpus) == [("cupy", [0, 1, 2, 3, 4, 5], 2_000_000)] * 2


@pytest.mark.gpu
@pytest.mark.skipif(len(gpus()) < 2 or not has_nccl(), reason="needs two GPUs and NCCL")
def test_real_nccl_gives_the_cpus_weights():
    settings = {"kvstore": "allreduce", "steps": 5, "global_batch_size": 50}
    assert distance(labkit.train(transport="nccl", **settings), labkit.train(device="cpu", **settings)) < 1e-4


def test_nccl_is_used_only_when_each_rank_has_its_own_gpu(stand_ins):
    own, shared = (labkit.train(cluster=stand_ins, kvstore="allreduce", workers=n, steps=2) for n in (2, 3))
    assert "on stand-in over shm+nccl" in repr(own) or "tcp+nccl" in repr(own)
    assert "nccl" not in repr(shared)
    staged = [
        len(run.spans.query("lane == 'send' and phase == 'copy' and step == 0")) for run in (own, shared)
    ]
    assert staged == [0, 3 * 4]  # a ring of three sends four chunks from each rank
    with pytest.raises(labkit.RunError, match="a GPU of its own for each worker"):
        labkit.train(cluster=stand_ins, workers=3, transport="nccl")
    assert_clean(stand_ins)


def test_servers_do_not_use_up_gpu_workers(stand_ins):
    processes = labkit.train(cluster=stand_ins, steps=1)._record.facts.processes
    assert set(processes["server"]) < set(processes["worker"])


def test_under_dask_cuda_each_process_takes_its_first_gpu():
    from types import SimpleNamespace

    from labkit.config.settings import Deployment
    from labkit.runtime.dask.homes import choose

    orders = {"a": "012", "b": "120", "c": "201", "cpu": ""}
    free = {
        name: SimpleNamespace(ip="h", pid=0, gpus=dict.fromkeys(cards), nccl=True)
        for name, cards in orders.items()
    }
    homes = choose(Deployment(workers=3, servers=1), free, on_gpus=True, growing=False)
    assert (homes.names, homes.gpus, homes.nccl) == (["a", "b", "c", "cpu"], [0, 0, 0], True)


def test_asking_for_a_gpu_that_is_absent_is_an_error():
    code = "import labkit; labkit.train(device='gpu')"
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True
    )
    assert b"ConfigError: This run needs GPUs" in done.stderr


@pytest.mark.skipif("REAL_CUPY" not in os.environ, reason="needs $REAL_CUPY, a Python that has CuPy and NCCL")
def test_the_stand_in_offers_only_what_the_real_cupy_does():
    lines = subprocess.check_output(
        [os.environ["REAL_CUPY"], HERE / "compare_api.py"], text=True
    ).splitlines()
    assert lines[:-1] == []
    assert lines[-1].startswith("compared with CuPy")


def test_convolutional_layers_give_the_cpus_weights(on_gpus):
    nn = labkit.nn
    block = nn.Residual([nn.Conv(4, padding=1), nn.BatchNorm()])
    model = nn.Sequential(
        nn.Conv(4), block, nn.ReLU(), nn.MaxPool(3, 2, 1), nn.Dropout(), nn.GlobalAvgPool(), nn.Dense()
    )
    run = labkit.train(resume=labkit.train(model=model, steps=2, **on_gpus), steps=4, **on_gpus)
    assert distance(run, labkit.train(model=model, steps=4, device="cpu")) < 1e-4


@pytest.mark.gpu
@pytest.mark.skipif(not gpus(), reason="needs a GPU and CuPy")
def test_a_pytorch_module_shares_cupys_memory_through_dlpack():
    nn = pytest.importorskip("torch").nn
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 10))
    assert (
        distance(*(labkit.train(model=model, steps=5, bucket_mb=0, device=d) for d in ("gpu", "cpu"))) < 1e-4
    )
