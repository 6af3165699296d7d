"""Every collective gives the right values over `Comm`, and PyTorch's parallel styles run on it."""

import pytest

import labkit

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.untimed


def every_collective():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size = dist.get_rank(), dist.get_world_size()

    def of(rank, *shape, dtype=torch.float32):
        count = torch.Size(shape).numel()
        return ((torch.arange(count) * (rank + 2) + rank) % 7).reshape(shape).to(dtype)

    def everyones(*shape, dtype=torch.float32):
        return torch.stack([of(each, *shape, dtype=dtype) for each in range(size)])

    same = torch.testing.assert_close
    for dtype in torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8:
        for shape in (), (0,), (5, 3), (70_001,):
            x = of(rank, *shape, dtype=dtype)
            dist.all_reduce(x)
            same(x, everyones(*shape, dtype=dtype).sum(0).to(dtype))
    ways = {"AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin, "PRODUCT": torch.prod}
    for name, reduce in ways.items():
        op, expected = getattr(dist.ReduceOp, name), reduce(everyones(6, 2), 0)
        x = of(rank, 6, 2)
        dist.all_reduce(x, op)
        same(x, expected)
        part = torch.empty(2, 2)
        dist.reduce_scatter(part, list(of(rank, 6, 2).chunk(size)), op)
        same(part, expected.chunk(size)[rank])

    strided = of(rank, 4, 6)[:, ::2]
    works = [dist.all_reduce(strided, async_op=True), dist.broadcast(x := of(rank, 3, 2).T, 2, async_op=True)]
    for work in reversed(works):
        work.wait()
    same(strided, everyones(4, 6).sum(0)[:, ::2])
    same(x, of(2, 3, 2).T)
    dist.reduce(x := of(rank, 4), dst=1)
    same(x, everyones(4).sum(0) if rank == 1 else of(rank, 4))

    parts = [torch.empty(2, 2, dtype=torch.bool) for _ in range(size)]
    dist.all_gather(parts, of(rank, 2, 2, dtype=torch.bool))
    same(torch.stack(parts), everyones(2, 2, dtype=torch.bool))
    parts = [torch.empty(5) for _ in range(size)] if rank == 2 else None
    dist.gather(of(rank, 5), parts, dst=2)
    dist.scatter(x := torch.empty(5), parts, src=2)
    same(x, of(rank, 5))
    objects = [None] * size
    dist.all_gather_object(objects, {"rank": "r" * rank})
    assert objects == [{"rank": "r" * each} for each in range(size)]

    # Rank r sends r + 1 values to each.
    received = torch.empty(1 + 2 + 3)
    dist.all_to_all_single(received, of(rank, size * (rank + 1)), [1, 2, 3], [rank + 1] * size)
    same(received, torch.cat([of(each, size * (each + 1)).chunk(size)[rank] for each in range(size)]))

    left, right = (rank - 1) % size, (rank + 1) % size
    first, second = torch.empty(40_000), torch.empty(2)
    receives = [dist.irecv(first, left, tag=1), dist.irecv(second, left, tag=2)]
    dist.send(of(rank, 2), right, tag=2)
    receives[1].wait()  # before the other has even been sent
    dist.send(of(rank, 40_000), right, tag=1)
    receives[0].wait()
    same((first, second), (of(left, 40_000), of(left, 2)))

    ends = dist.new_group([0, 2])
    if rank != 1:
        dist.broadcast(x := of(rank, 3), src=2, group=ends)
        same(x, of(2, 3))
    with torch.inference_mode():
        dist.all_reduce(x := of(rank, 3) + 0, async_op=True).wait()
    same(x, everyones(3).sum(0))
    dist.all_reduce(sparse := of(rank, 4).to_sparse())
    same(sparse.to_dense(), everyones(4).sum(0))
    with pytest.raises(NotImplementedError, match="need a src"):
        dist.recv(x)
    dist.barrier()
    return "all right"


def test_every_collective_gives_the_right_values():
    run = labkit.torchrun(every_collective, workers=3, backend="labkit").wait()
    assert run.results == ["all right"] * 3
    assert run.notes[0] == "Sparse tensors go by the script's own backend, and not by labkit's."
    assert "No steps were seen" in run.notes[1]
    assert {"allreduce", "allgather", "reduce_scatter", "alltoall", "recv"} <= set(run.spans["phase"])


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)).double()


def batch(step):
    x = torch.randn(8, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    return x, x[:, :2].sin()


def train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(8):
        backward(*batch(step))
        optimizer.step()
        optimizer.zero_grad()


def train_whole(model):
    train(model, lambda x, y: torch.nn.functional.mse_loss(model(x), y).backward())
    return model


def tensor_parallel():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    train_whole(parallelize_module(new_model(), init_device_mesh("cpu", (2,)), plan))


def pipeline():
    import torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    part = new_model()[:2] if rank == 0 else new_model()[2:]
    stage = PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    train(part, lambda x, y: schedule.step(x) if rank == 0 else schedule.step(target=y))
    return part.state_dict()


def test_tensor_parallelism_equals_one_process_and_counts_each_sample_once():
    run = labkit.torchrun(tensor_parallel, workers=2, backend="labkit").wait()
    torch.testing.assert_close(run.state_dict(), train_whole(new_model()).state_dict(), rtol=0, atol=1e-12)
    assert run.steps.groupby("step")["samples"].sum().tolist() == [8] * 8
    assert run.what_if(latency="10 ms").throughput < 8 / 0.02  # each step waits for a sum of two hops
    with pytest.raises(labkit.ConfigError, match="play different parts"):
        run.what_if(workers=4)


def test_a_pipeline_equals_one_process_and_counts_each_sample_once():
    run = labkit.torchrun(pipeline, workers=2, backend="labkit").wait()
    first, second = run.results
    torch.testing.assert_close(
        first | second, dict(train_whole(new_model()).state_dict()), rtol=0, atol=1e-12
    )
    assert run.steps.groupby("step")["samples"].sum().tolist()[1:] == [8] * 7
    assert run.weights == {}
    assert any("cut into stages" in note for note in run.notes)
    replayed = run.what_if(latency="10 ms")
    assert replayed.spans.query("step == 2 and phase == 'recv'")["bytes"].tolist() == [2 * 8 * 8] * 8
    assert replayed.throughput < 8 / 0.02
