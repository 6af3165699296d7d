"""Each fault ends in an error that names it, and the next run works."""

import os
import sys

import pytest
from cards import carried, client_of, faulty, pretend_host
from helpers import assert_clean, until

import labkit

BY_NCCL = {"kvstore": "allreduce", "transport": "nccl", "steps": 3}


def fail_an_assertion(comm):
    """After this, CUDA refuses every call that the process makes."""
    import cupy

    x = comm.empty(10)
    if comm.rank == 1:
        cupy.RawKernel('extern "C" __global__ void fail() { assert(0); }', "fail")((1,), (1,), ())
    comm.allreduce(x)


def pool_bytes(client):
    def look():
        return sys.modules["cupy"].get_default_memory_pool().total_bytes() if "cupy" in sys.modules else 0

    return sum(client.run(look).values())


@pytest.mark.parametrize("kvstore", ["dist_sync", "allreduce", "zero"])
def test_a_run_gives_its_gpu_memory_back(on_gpus, kvstore):
    labkit.train(kvstore=kvstore, steps=3, **on_gpus)
    until(lambda: pool_bytes(client_of(on_gpus)) == 0)


def test_a_pytorch_module_gives_its_gpu_memory_back(on_gpus):
    nn = pytest.importorskip("torch").nn
    labkit.train(model=nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), steps=3, **on_gpus)
    until(lambda: pool_bytes(client_of(on_gpus)) == 0)


def test_a_result_that_the_caller_cannot_load_is_named(stand_ins):
    def main(comm):
        import cupy

        return cupy.ndarray

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy._array", None)
        with pytest.raises(labkit.RunError, match=r"Rank 0 returned something .* return x.get\(\)"):
            labkit.spmd(main, device="gpu", cluster=stand_ins)


def test_running_out_of_memory(on_gpus):
    def main(comm):
        x = comm.empty(1000)
        comm.allreduce(comm.empty(1 << 40) if comm.rank else x)

    with pytest.raises(labkit.RunError, match="Rank 1 failed with OutOfMemoryError"):
        labkit.spmd(main, **on_gpus)
    until(lambda: pool_bytes(client_of(on_gpus)) == 0)
    assert_clean(on_gpus["cluster"])


def test_a_model_that_does_not_fit(stand_ins):
    with faulty(stand_ins, memory=200_000), pytest.raises(labkit.RunError, match="OutOfMemoryError"):
        labkit.train(cluster=stand_ins, **BY_NCCL)
    assert_clean(stand_ins)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("start fails", "NCCL failed in its start"),
        ("start hangs", "NCCL did not return from its start"),
        ("call hangs", "NCCL did not return from .* within timeout=3 s"),
        ("kernel hangs", "NCCL did not finish .* within timeout=3 s"),
    ],
)
def test_a_fault_in_nccl_on_one_rank(fault, words):
    with pretend_host(workers=2, cards=2) as client:
        labkit.train(cluster=client, **BY_NCCL)  # so that the short timeout has no imports to wait for
        one = list(client.nthreads())[:1]
        with faulty(client, one, planned={fault}), pytest.raises(labkit.RunError, match=words):
            labkit.train(cluster=client, timeout=3, **BY_NCCL)
        assert_clean(client)
        assert carried(labkit.train(cluster=client, **BY_NCCL))[0] > 0


def test_with_no_nanny_a_sticky_error_keeps_its_dask_worker_from_gpu_runs():
    with pretend_host(workers=3, cards=3) as client:
        with pytest.raises(labkit.RunError, match=r"Rank 1 failed with .*cudaErrorAssert") as caught:
            labkit.spmd(fail_an_assertion, device="gpu", cluster=client)
        spoilt = caught.value.run._record.info.processes["worker"][1]
        assert spoilt not in labkit.train(cluster=client, **BY_NCCL)._record.info.processes["worker"]
        with pytest.raises(labkit.RunError, match=f"{spoilt} must be restarted .*cudaErrorAssert"):
            labkit.train(cluster=client, workers=3, steps=3)
        assert labkit.train(cluster=client, workers=3, steps=3, device="cpu").status == "finished"


@pytest.fixture
def with_nannies(on_gpus):
    if on_gpus["cluster"] is None:
        yield on_gpus
        return
    with pretend_host(workers=2, cards=2, nanny=True) as client:
        yield on_gpus | {"cluster": client}


def test_a_sticky_error_has_its_dask_worker_restarted(with_nannies):
    labkit.train(steps=1, **with_nannies)
    before = client_of(with_nannies).run(os.getpid)
    with pytest.raises(labkit.RunError, match=r"Rank 1 failed with .*(?i:assert)") as caught:
        labkit.spmd(fail_an_assertion, **with_nannies)
    spoilt = caught.value.run._record.info.processes["worker"][1]
    assert labkit.train(steps=3, **with_nannies).status == "finished"
    assert before[spoilt] not in client_of(with_nannies).run(os.getpid, on_error="ignore").values()
